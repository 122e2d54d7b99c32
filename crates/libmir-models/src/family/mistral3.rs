use serde_json::json;

use super::{Family, mistral::MISTRAL};

pub(super) const MISTRAL3: Family = Family {
    multimodal_type: Some("mistral3"),
    defaults: || {
        let mut defaults = (MISTRAL.defaults)();
        defaults["tie_word_embeddings"] = json!(true);
        defaults
    },
    ..MISTRAL
};

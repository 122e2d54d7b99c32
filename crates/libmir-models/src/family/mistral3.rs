use serde_json::Value;

use super::{Blueprint, ministral3::MINISTRAL3, mistral::MISTRAL};

pub(super) const MISTRAL3: Blueprint =
    Blueprint { multimodal_type: Some("mistral3"), defaults: || tied(&MISTRAL), ..MISTRAL };

pub(super) const MISTRAL3_MINISTRAL: Blueprint =
    Blueprint { multimodal_type: Some("mistral3"), defaults: || tied(&MINISTRAL3), ..MINISTRAL3 };

fn tied(decoder: &Blueprint) -> Value {
    let mut defaults = (decoder.defaults)();
    defaults["tie_word_embeddings"] = true.into();
    defaults
}

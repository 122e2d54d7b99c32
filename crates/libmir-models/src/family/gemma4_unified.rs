use serde_json::json;

use super::{Family, gemma4::GEMMA4};

pub(super) const GEMMA4_UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    multimodal_type: Some("gemma4_unified"),
    defaults: || {
        let mut defaults = (GEMMA4.defaults)();
        defaults["hidden_size_per_layer_input"] = json!(0);
        defaults["max_position_embeddings"] = json!(262144);
        defaults["sliding_window"] = json!(1024);
        defaults
    },
    experts: None,
    tower: None,
    ..GEMMA4
};

use serde_json::json;

use super::{Blueprint, gemma4::GEMMA4};

pub(super) const GEMMA4_UNIFIED: Blueprint = Blueprint {
    model_type: "gemma4_unified_text",
    multimodal_type: Some("gemma4_unified"),
    defaults: || {
        let mut defaults = (GEMMA4.defaults)();
        defaults["hidden_size_per_layer_input"] = json!(0);
        defaults["max_position_embeddings"] = json!(262144);
        defaults["sliding_window"] = json!(1024);
        defaults
    },
    refused: &[("hidden_size_per_layer_input", "this family's layers have no inputs of their own")],
    layer_inputs: None,
    experts: None,
    tower: None,
    ..GEMMA4
};

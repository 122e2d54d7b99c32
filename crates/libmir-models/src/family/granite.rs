use std::convert::identity;

use serde_json::json;

use super::{Blueprint, Factor, Scales, llama::LLAMA};

pub(super) const GRANITE: Blueprint = Blueprint {
    model_type: "granite",
    defaults: || {
        let mut defaults = (LLAMA.defaults)();
        defaults["attention_multiplier"] = json!(1);
        defaults
    },
    scales: Scales {
        embedding: Factor::Setting("embedding_multiplier", identity),
        scores: Factor::Setting("attention_multiplier", identity),
        branches: Factor::Setting("residual_multiplier", identity),
        logits: Factor::Setting("logits_scaling", f32::recip),
        residual: None,
    },
    ..LLAMA
};

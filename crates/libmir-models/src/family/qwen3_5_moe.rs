use serde_json::json;

use super::{
    Blueprint, DenseLayers, Experts, SharedExpert, SharedWidth, Switch, qwen3_5::QWEN3_5,
    qwen3_moe::QWEN3_EXPERTS,
};

pub(super) const QWEN3_5_MOE: Blueprint = Blueprint {
    model_type: "qwen3_5_moe_text",
    multimodal_type: Some("qwen3_5_moe"),
    defaults: || {
        let mut defaults = (QWEN3_5.defaults)();
        defaults["hidden_size"] = json!(2048);
        defaults["num_hidden_layers"] = json!(40);
        defaults["num_key_value_heads"] = json!(2);
        defaults["moe_intermediate_size"] = json!(512);
        defaults["shared_expert_intermediate_size"] = json!(512);
        defaults["num_experts"] = json!(256);
        defaults["num_experts_per_tok"] = json!(8);
        defaults
    },
    experts: Some(Experts {
        renormalized: Switch::On,
        dense_layers: DenseLayers::None,
        shared: Some(SHARED_EXPERT),
        ..QWEN3_EXPERTS
    }),
    ..QWEN3_5
};

pub(super) const SHARED_EXPERT: SharedExpert = SharedExpert {
    module: "mlp.shared_expert",
    width: SharedWidth::Features("shared_expert_intermediate_size"),
    gate: Some("mlp.shared_expert_gate"),
};

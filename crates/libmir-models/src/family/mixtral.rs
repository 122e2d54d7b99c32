use serde_json::json;

use super::{
    Blueprint, DenseLayers, ExpertLayout, Experts, Factor, Fusion, PROJECTIONS, Switch,
    mistral::MISTRAL,
};

pub(super) const MIXTRAL: Blueprint = Blueprint {
    model_type: "mixtral",
    defaults: || {
        json!({
            "vocab_size": 32000,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 1000000,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        })
    },
    experts: Some(MIXTRAL_EXPERTS),
    ..MISTRAL
};

pub(super) const MIXTRAL_EXPERTS: Experts = Experts {
    enabled: Switch::On,
    count: ["num_experts", "num_local_experts"],
    selected: "num_experts_per_tok",
    width: "intermediate_size",
    renormalized: Switch::On,
    sigmoid: None,
    weight_scale: Factor::Usual,
    dense_layers: DenseLayers::None,
    bias: Switch::Off,
    routers: &["block_sparse_moe.gate", "mlp.gate"],
    layouts: &[
        ExpertLayout::Separate("block_sparse_moe.experts", ["w1", "w3", "w2"]),
        ExpertLayout::Separate("block_sparse_moe.experts", PROJECTIONS),
        ExpertLayout::Separate("mlp.experts", ["w1", "w3", "w2"]),
        ExpertLayout::Separate("mlp.experts", PROJECTIONS),
        ExpertLayout::gate_up_proj("mlp.experts", Fusion::Halves),
        ExpertLayout::gate_up_proj("block_sparse_moe.experts", Fusion::Halves),
        ExpertLayout::Stacked("block_sparse_moe.switch_mlp"),
    ],
    router_norm: None,
    expert_scales: None,
    beside: None,
    shared: None,
};

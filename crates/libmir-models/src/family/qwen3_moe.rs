use serde_json::json;

use super::{
    Blueprint, DenseLayers, ExpertLayout, Experts, Fusion, PROJECTIONS, SlidingLayers, Switch,
    mixtral::MIXTRAL_EXPERTS, qwen3::QWEN3,
};

pub(super) const QWEN3_MOE: Blueprint = Blueprint {
    model_type: "qwen3_moe",
    defaults: || {
        json!({
            "vocab_size": 151936,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000,
            "sliding_window": 4096,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        })
    },
    sliding: Some((Switch::Setting("use_sliding_window"), SlidingLayers::All)),
    experts: Some(QWEN3_EXPERTS),
    ..QWEN3
};

pub(super) const QWEN3_EXPERTS: Experts = Experts {
    count: ["num_local_experts", "num_experts"],
    width: "moe_intermediate_size",
    renormalized: Switch::Setting("norm_topk_prob"),
    dense_layers: DenseLayers::Listed("decoder_sparse_step", "mlp_only_layers"),
    routers: &["mlp.gate"],
    layouts: &[
        ExpertLayout::Separate("mlp.experts", PROJECTIONS),
        ExpertLayout::gate_up_proj("mlp.experts", Fusion::Halves),
        ExpertLayout::Stacked("mlp.switch_mlp"),
    ],
    ..MIXTRAL_EXPERTS
};

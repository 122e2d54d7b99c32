use serde_json::json;

use super::{
    Blueprint, Every, ExpertLayout, Experts, Fusion, Gate, PROJECTIONS, SlidingLayers, Switch,
    llama::LLAMA, mixtral::MIXTRAL_EXPERTS,
};

pub(super) const GPT_OSS: Blueprint = Blueprint {
    model_type: "gpt_oss",
    defaults: || {
        json!({
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "attention_bias": true,
            "swiglu_limit": 7,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": false,
                "original_max_position_embeddings": 4096,
            },
            "sliding_window": 128,
            "sliding_window_pattern": 2,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        })
    },
    activation: Gate::Clamped { alpha: 1.702, limit: "swiglu_limit" },
    sliding: Some((Switch::On, SlidingLayers::Except(Every::Nth("sliding_window_pattern")))),
    sinks: Some("self_attn.sinks"),
    experts: Some(Experts {
        bias: Switch::On,
        routers: &["mlp.router"],
        layouts: &[
            ExpertLayout::gate_up_proj("mlp.experts", Fusion::InterleavedColumns),
            ExpertLayout::Separate("mlp.experts", PROJECTIONS),
            ExpertLayout::Stacked("mlp.experts"),
        ],
        ..MIXTRAL_EXPERTS
    }),
    ..LLAMA
};

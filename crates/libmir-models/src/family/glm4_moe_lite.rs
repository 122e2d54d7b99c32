use serde_json::json;

use super::{
    Blueprint, DenseLayers, Experts,
    deepseek_v3::{DEEPSEEK_EXPERTS, DEEPSEEK_V3},
};

pub(super) const GLM4_MOE_LITE: Blueprint = Blueprint {
    model_type: "glm4_moe_lite",
    defaults: || {
        json!({
            "vocab_size": 154880,
            "hidden_size": 2048,
            "intermediate_size": 10240,
            "num_hidden_layers": 47,
            "num_attention_heads": 20,
            "max_position_embeddings": 202752,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
            "q_lora_rank": 768,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 192,
            "qk_rope_head_dim": 64,
            "v_head_dim": 256,
            "rope_interleave": true,
            "moe_intermediate_size": 1536,
            "n_routed_experts": 64,
            "num_experts_per_tok": 4,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.8,
            "norm_topk_prob": true,
            "n_group": 1,
            "topk_group": 1,
        })
    },
    experts: Some(Experts {
        dense_layers: DenseLayers::Typed("mlp_layer_types"),
        ..DEEPSEEK_EXPERTS
    }),
    ..DEEPSEEK_V3
};

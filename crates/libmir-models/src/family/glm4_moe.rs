use serde_json::json;

use super::{Blueprint, HeadNorms, Norms, Switch, deepseek_v3::DEEPSEEK_V3, llama::LLAMA};

pub(super) const GLM4_MOE: Blueprint = Blueprint {
    model_type: "glm4_moe",
    defaults: || {
        json!({
            "vocab_size": 151552,
            "hidden_size": 4096,
            "intermediate_size": 10944,
            "num_hidden_layers": 46,
            "num_attention_heads": 96,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
            "partial_rotary_factor": 0.5,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 128,
            "num_experts_per_tok": 8,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1,
            "norm_topk_prob": true,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "num_nextn_predict_layers": 1,
        })
    },
    output_bias: Switch::Off,
    norms: Norms { heads: HeadNorms::EachHead(Switch::Setting("use_qk_norm")), ..LLAMA.norms },
    rotation: LLAMA.rotation,
    is_latent: false,
    ..DEEPSEEK_V3
};

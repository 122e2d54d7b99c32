use serde_json::json;

use super::{Blueprint, Fused, Norms, Rotation, Switch, llama::LLAMA};

pub(super) const GLM4: Blueprint = Blueprint {
    model_type: "glm4",
    defaults: || {
        json!({
            "vocab_size": 151552,
            "hidden_size": 4096,
            "intermediate_size": 13696,
            "num_hidden_layers": 40,
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "max_position_embeddings": 131072,
            "hidden_act": "silu",
            "rms_norm_eps": 1.5625e-7,
            "rope_theta": 10000,
            "head_dim": 128,
            "partial_rotary_factor": 0.5,
            "attention_bias": true,
        })
    },
    output_bias: Switch::Off,
    mlp_bias: Switch::Off,
    fused: Fused { query_key_value: None, gate_up: Some("mlp.gate_up_proj") },
    norms: Norms {
        attention_output: Some("post_self_attn_layernorm"),
        feed_forward_output: Some("post_mlp_layernorm"),
        ..LLAMA.norms
    },
    rotation: Rotation { interleaved: Switch::On, ..LLAMA.rotation },
    ..LLAMA
};

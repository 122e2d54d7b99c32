use serde_json::json;

use super::{Blueprint, Fused, mistral::MISTRAL};

pub(super) const PHI3: Blueprint = Blueprint {
    model_type: "phi3",
    defaults: || {
        json!({
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
        })
    },
    fused: Fused { query_key_value: Some("self_attn.qkv_proj"), gate_up: Some("mlp.gate_up_proj") },
    ..MISTRAL
};

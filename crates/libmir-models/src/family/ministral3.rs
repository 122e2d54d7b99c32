use serde_json::json;

use super::{Blueprint, Rotation, mistral::MISTRAL};

pub(super) const MINISTRAL3: Blueprint = Blueprint {
    model_type: "ministral3",
    defaults: || {
        json!({
            "vocab_size": 131072,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 34,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 262144,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
            "head_dim": 128,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000000,
                "factor": 16,
                "original_max_position_embeddings": 16384,
                "mscale": 1,
                "mscale_all_dim": 1,
                "llama_4_scaling_beta": 0.1,
            },
        })
    },
    rotation: Rotation { query_growth: Some("llama_4_scaling_beta"), ..MISTRAL.rotation },
    ..MISTRAL
};

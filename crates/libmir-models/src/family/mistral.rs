use serde_json::json;

use super::{Blueprint, SlidingLayers, Switch, llama::LLAMA};

pub(super) const MISTRAL: Blueprint = Blueprint {
    model_type: "mistral",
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
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000,
            "sliding_window": 4096,
        })
    },
    query_key_value_bias: Switch::Off,
    output_bias: Switch::Off,
    mlp_bias: Switch::Off,
    sliding: Some((Switch::On, SlidingLayers::All)),
    ..LLAMA
};

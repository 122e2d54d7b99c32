use serde_json::json;

use super::{Blueprint, SlidingLayers, Switch, llama::LLAMA};

pub(super) const QWEN2: Blueprint = Blueprint {
    model_type: "qwen2",
    defaults: || {
        json!({
            "vocab_size": 151936,
            "hidden_size": 4096,
            "intermediate_size": 22016,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "max_position_embeddings": 32768,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000,
            "sliding_window": 4096,
            "max_window_layers": 28,
        })
    },
    query_key_value_bias: Switch::On,
    output_bias: Switch::Off,
    mlp_bias: Switch::Off,
    sliding: Some((
        Switch::Setting("use_sliding_window"),
        SlidingLayers::From("max_window_layers"),
    )),
    ..LLAMA
};

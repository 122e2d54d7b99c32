use serde_json::json;

use super::{Blueprint, Every, Rotation, SlidingLayers, Switch, Unrotated, llama::LLAMA};

pub(super) const SMOLLM3: Blueprint = Blueprint {
    model_type: "smollm3",
    defaults: || {
        json!({
            "vocab_size": 128256,
            "hidden_size": 2048,
            "intermediate_size": 11008,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 2000000,
            "no_rope_layer_interval": 4,
            "tie_word_embeddings": true,
        })
    },
    rotation: Rotation {
        unrotated: Some(Unrotated {
            zeros: "no_rope_layers",
            every: Every::Nth("no_rope_layer_interval"),
        }),
        ..LLAMA.rotation
    },
    sliding: Some((Switch::Setting("use_sliding_window"), SlidingLayers::Unrotated)),
    ..LLAMA
};

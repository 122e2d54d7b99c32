use serde_json::json;

use super::{Blueprint, HeadNorms, Norms, Switch, llama::LLAMA};

pub(super) const OLMO2: Blueprint = Blueprint {
    model_type: "olmo2",
    defaults: || {
        json!({
            "vocab_size": 50304,
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 2048,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
        })
    },
    mlp_bias: Switch::Off,
    norms: Norms {
        attention: None,
        attention_output: Some("post_attention_layernorm"),
        feed_forward: None,
        feed_forward_output: Some("post_feedforward_layernorm"),
        heads: HeadNorms::AllHeads,
        ..LLAMA.norms
    },
    ..LLAMA
};

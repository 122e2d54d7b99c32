use serde_json::json;

use super::{
    Blueprint, Every, Factor, Gate, HeadNorms, Norms, Rotation, Scales, SlidingLayers, Softcap,
    Switch, llama::LLAMA,
};

pub(super) const GEMMA3: Blueprint = Blueprint {
    model_type: "gemma3_text",
    multimodal_type: Some("gemma3"),
    defaults: || {
        json!({
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "rope_theta": 1000000,
            "rope_local_base_freq": 10000,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": true,
        })
    },
    activation: Gate::Named("hidden_activation"),
    mlp_bias: Switch::Off,
    norms: Norms {
        attention_output: Some("post_attention_layernorm"),
        feed_forward: Some("pre_feedforward_layernorm"),
        feed_forward_output: Some("post_feedforward_layernorm"),
        heads: HeadNorms::EachHead(Switch::On),
        offset: 1.0,
        ..LLAMA.norms
    },
    scales: Scales {
        embedding: Factor::Setting("hidden_size", f32::sqrt),
        scores: Factor::Setting("query_pre_attn_scalar", |size| size.sqrt().recip()),
        ..LLAMA.scales
    },
    sliding: Some((Switch::On, SlidingLayers::Except(Every::Nth("sliding_window_pattern")))),
    rotation: Rotation { local_theta: Some("rope_local_base_freq"), ..LLAMA.rotation },
    logit_softcap: Some(Softcap::TextOnly("final_logit_softcapping")),
    ..LLAMA
};

use serde_json::json;

use super::{
    AttentionGate, Blueprint, Every, Factor, HeadNorms, Norms, Rotation, Scales, SlidingLayers,
    Softcap, Switch, Unrotated, gemma3::GEMMA3, llama::LLAMA,
};

pub(super) const MUSE_GLIMMER: Blueprint = Blueprint {
    model_type: "muse_glimmer_text",
    defaults: || {
        json!({
            "vocab_size": 202048,
            "hidden_size": 6656,
            "intermediate_size": 19968,
            "num_hidden_layers": 52,
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
            "head_dim": 128,
            "hidden_activation": "silu",
            "post_norm_eps": 1e-8,
            "sliding_window": 2048,
            "qk_scale_factor": 3.87,
            "output_multiplier": 0.19611613513818404,
            "final_logit_softcapping": 20,
        })
    },
    multimodal_type: Some("muse_glimmer"),
    norms: Norms {
        output_epsilon: "post_norm_eps",
        heads: HeadNorms::Weightless,
        embedding: true,
        plain_final: true,
        ..GEMMA3.norms
    },
    scales: Scales {
        scores: Factor::Times("qk_scale_factor"),
        logits: Factor::Times("output_multiplier"),
        ..LLAMA.scales
    },
    sliding: Some((Switch::On, SlidingLayers::Except(Every::FromLast(4)))),
    rotation: Rotation {
        unrotated: Some(Unrotated { zeros: "layer_rope_theta", every: Every::FromLast(4) }),
        ..LLAMA.rotation
    },
    attention_gate: Some(AttentionGate::Module("self_attn.gate_proj")),
    logit_softcap: Some(Softcap::Always("final_logit_softcapping")),
    ..GEMMA3
};

use serde_json::json;

use super::{Factor, Family, Fused, Gate, Norms, Scales, Switch};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    multimodal_type: None,
    defaults: || {
        json!({
            "vocab_size": 32000,
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 2048,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000,
        })
    },
    refused: &[],
    activation: Gate::Named("hidden_act"),
    query_key_value_bias: Switch::Setting("attention_bias"),
    output_bias: Switch::Setting("attention_bias"),
    mlp_bias: Switch::Setting("mlp_bias"),
    fused: Fused { query_key_value: None, gate_up: None },
    norms: Norms {
        attention: "input_layernorm",
        attention_output: None,
        feed_forward: "post_attention_layernorm",
        feed_forward_output: None,
        query: None,
        key: None,
        value: false,
        offset: 0.0,
    },
    scales: Scales {
        embedding: Factor::Usual,
        scores: Factor::Usual,
        branches: Factor::Usual,
        logits: Factor::Usual,
        residual: None,
    },
    sliding: None,
    full_layers: None,
    sharing: None,
    local_theta: None,
    unrotated: None,
    sinks: None,
    attention_gate: None,
    delta: None,
    logit_softcap: None,
    experts: None,
    tower: None,
};

use serde_json::json;

use super::{
    Blueprint, Experts, HeadNorms, Norms, Rotation, Sigmoid,
    mixtral::{MIXTRAL, MIXTRAL_EXPERTS},
};

pub(super) const MINIMAX_M2: Blueprint = Blueprint {
    model_type: "minimax_m2",
    defaults: || {
        json!({
            "vocab_size": 200064,
            "hidden_size": 3072,
            "intermediate_size": 1536,
            "num_hidden_layers": 62,
            "num_attention_heads": 48,
            "num_key_value_heads": 8,
            "max_position_embeddings": 196608,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 5000000,
            "head_dim": 128,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
        })
    },
    refused: &[("shared_intermediate_size", "this family has no shared expert")],
    fixed: &[
        ("scoring_func", "sigmoid"),
        ("use_routing_bias", "true"),
        ("use_qk_norm", "true"),
        ("qk_norm_type", "per_layer"),
    ],
    norms: Norms { heads: HeadNorms::AllHeads, ..MIXTRAL.norms },
    rotation: Rotation { size: Some("rotary_dim"), ..MIXTRAL.rotation },
    experts: Some(Experts {
        sigmoid: Some(Sigmoid {
            biases: &["block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"],
            groups: None,
        }),
        ..MIXTRAL_EXPERTS
    }),
    ..MIXTRAL
};

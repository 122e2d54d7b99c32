use serde_json::json;

use super::{
    Blueprint, DenseLayers, DraftHead, Experts, Factor, Rotation, SharedExpert, SharedWidth,
    Sigmoid, Switch, llama::LLAMA, qwen3_moe::QWEN3_EXPERTS,
};

pub(super) const DEEPSEEK_V3: Blueprint = Blueprint {
    model_type: "deepseek_v3",
    defaults: || {
        json!({
            "vocab_size": 129280,
            "hidden_size": 7168,
            "intermediate_size": 18432,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "max_position_embeddings": 4096,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "rope_interleave": true,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 256,
            "num_experts_per_tok": 8,
            "n_shared_experts": 1,
            "routed_scaling_factor": 2.5,
            "norm_topk_prob": true,
            "n_group": 8,
            "topk_group": 4,
            "first_k_dense_replace": 3,
            "num_nextn_predict_layers": 1,
        })
    },
    fixed: &[("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", "1")],
    mlp_bias: Switch::Off,
    rotation: Rotation { interleaved: Switch::Setting("rope_interleave"), ..LLAMA.rotation },
    is_latent: true,
    experts: Some(DEEPSEEK_EXPERTS),
    draft_head: Some(DraftHead {
        module: None,
        embedding_norm: "enorm",
        feature_norm: "hnorm",
        entry: "eh_proj",
        final_norm: "shared_head.norm",
    }),
    ..LLAMA
};

pub(super) const DEEPSEEK_EXPERTS: Experts = Experts {
    count: ["num_local_experts", "n_routed_experts"],
    sigmoid: Some(Sigmoid {
        biases: &["mlp.gate.e_score_correction_bias"],
        groups: Some(["n_group", "topk_group"]),
    }),
    weight_scale: Factor::Times("routed_scaling_factor"),
    dense_layers: DenseLayers::First("first_k_dense_replace"),
    shared: Some(SharedExpert {
        module: "mlp.shared_experts",
        width: SharedWidth::Experts("n_shared_experts"),
        gate: None,
    }),
    ..QWEN3_EXPERTS
};

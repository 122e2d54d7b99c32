use serde_json::json;

use super::{
    Blueprint, Delta, DeltaInputs, Experts,
    llama::LLAMA,
    qwen3_5::QWEN3_5_DELTA,
    qwen3_5_moe::{QWEN3_5_MOE, SHARED_EXPERT},
    qwen3_moe::QWEN3_EXPERTS,
};

pub(super) const QWEN3_NEXT: Blueprint = Blueprint {
    model_type: "qwen3_next",
    multimodal_type: None,
    defaults: || {
        let mut defaults = (QWEN3_5_MOE.defaults)();
        defaults["vocab_size"] = json!(151936);
        defaults["intermediate_size"] = json!(5632);
        defaults["num_hidden_layers"] = json!(48);
        defaults["num_experts"] = json!(512);
        defaults["num_experts_per_tok"] = json!(10);
        defaults["norm_topk_prob"] = json!(true);
        defaults
    },
    delta: Some(Delta {
        inputs: DeltaInputs::ByKeyHead {
            vectors: "linear_attn.in_proj_qkvz",
            scalars: "linear_attn.in_proj_ba",
        },
        ..QWEN3_5_DELTA
    }),
    experts: Some(Experts { shared: Some(SHARED_EXPERT), ..QWEN3_EXPERTS }),
    rotation: LLAMA.rotation,
    tower: None,
    ..QWEN3_5_MOE
};

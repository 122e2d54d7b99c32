use std::convert::identity;

use serde_json::json;

use super::{
    ExpertLayout, Experts, Factor, Family, Fusion, PROJECTIONS, Scales, llama::LLAMA,
    mixtral::MIXTRAL_EXPERTS,
};

pub(super) const GRANITE_MOE: Family = Family {
    model_type: "granitemoe",
    defaults: || {
        let mut defaults = (LLAMA.defaults)();
        defaults["attention_multiplier"] = json!(1);
        defaults["num_local_experts"] = json!(8);
        defaults["num_experts_per_tok"] = json!(2);
        defaults
    },
    scales: Scales {
        embedding: Factor::Setting("embedding_multiplier", identity),
        scores: Factor::Setting("attention_multiplier", identity),
        branches: Factor::Setting("residual_multiplier", identity),
        logits: Factor::Setting("logits_scaling", f32::recip),
        residual: None,
    },
    experts: Some(Experts {
        routers: &["block_sparse_moe.router.layer", "block_sparse_moe.router"],
        layouts: &[
            ExpertLayout::Fused(
                "block_sparse_moe",
                ["input_linear.weight", "output_linear.weight"],
                Fusion::Halves,
            ),
            ExpertLayout::gate_up_proj("block_sparse_moe.experts", Fusion::Halves),
            ExpertLayout::Separate("block_sparse_moe.experts", PROJECTIONS),
            ExpertLayout::Stacked("block_sparse_moe.switch_mlp"),
        ],
        ..MIXTRAL_EXPERTS
    }),
    ..LLAMA
};

use serde_json::json;

use super::{
    Blueprint, ExpertLayout, Experts, Fusion, PROJECTIONS, granite::GRANITE,
    mixtral::MIXTRAL_EXPERTS,
};

pub(super) const GRANITE_MOE: Blueprint = Blueprint {
    model_type: "granitemoe",
    defaults: || {
        let mut defaults = (GRANITE.defaults)();
        defaults["num_local_experts"] = json!(8);
        defaults["num_experts_per_tok"] = json!(2);
        defaults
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
    ..GRANITE
};

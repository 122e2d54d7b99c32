use serde_json::json;

use super::{
    Beside, Blueprint, ExpertLayout, Experts, Factor, FullLayers, Fusion, GatedTower, Norms,
    PROJECTIONS, Rotation, Scales, Sharing, Softcap, Switch, Tower, gemma3::GEMMA3,
    mixtral::MIXTRAL_EXPERTS,
};

pub(super) const GEMMA4: Blueprint = Blueprint {
    model_type: "gemma4_text",
    multimodal_type: Some("gemma4"),
    defaults: || {
        json!({
            "vocab_size": 262144,
            "hidden_size": 2304,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "pad_token_id": 0,
            "intermediate_size": 9216,
            "num_hidden_layers": 30,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "global_head_dim": 512,
            "max_position_embeddings": 131072,
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "rope_parameters": {
                "sliding_attention": { "rope_theta": 10000 },
                "full_attention": {
                    "rope_type": "proportional",
                    "partial_rotary_factor": 0.25,
                    "rope_theta": 1000000,
                },
            },
            "sliding_window": 512,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": true,
        })
    },
    layer_inputs: Some("hidden_size_per_layer_input"),
    norms: Norms { value: true, offset: 0.0, ..GEMMA3.norms },
    scales: Scales { scores: Factor::Fixed(1.0), residual: Some("layer_scalar"), ..GEMMA3.scales },
    full_layers: Some(FullLayers {
        head_size: "global_head_dim",
        kv_heads: "num_global_key_value_heads",
        keys_are_values: Switch::Setting("attention_k_eq_v"),
        two_way_spans: false,
    }),
    sharing: Some(Sharing {
        layers: "num_kv_shared_layers",
        double_mlp: Switch::Setting("use_double_wide_mlp"),
    }),
    rotation: Rotation { local_theta: None, ..GEMMA3.rotation },
    logit_softcap: Some(Softcap::Always("final_logit_softcapping")),
    experts: Some(Experts {
        enabled: Switch::Setting("enable_moe_block"),
        count: ["num_local_experts", "num_experts"],
        selected: "top_k_experts",
        width: "moe_intermediate_size",
        routers: &["router.proj"],
        layouts: &[
            ExpertLayout::gate_up_proj("experts", Fusion::Halves),
            ExpertLayout::Separate("experts", PROJECTIONS),
            ExpertLayout::Separate("moe.experts", PROJECTIONS),
            ExpertLayout::gate_up_proj("moe.experts", Fusion::Halves),
            ExpertLayout::gate_up_proj("moe", Fusion::Halves),
            ExpertLayout::Stacked("experts.switch_glu"),
        ],
        router_norm: Some("router.scale"),
        expert_scales: Some("router.per_expert_scale"),
        beside: Some(Beside {
            mlp_output: "post_feedforward_layernorm_1",
            experts: "pre_feedforward_layernorm_2",
            experts_output: "post_feedforward_layernorm_2",
        }),
        ..MIXTRAL_EXPERTS
    }),
    tower: Some(&TOWER),
    ..GEMMA3
};

const TOWER: Tower = Tower::Gated(GatedTower {
    family: Blueprint {
        model_type: "gemma4_vision",
        defaults: || {
            json!({
                "hidden_size": 768,
                "intermediate_size": 3072,
                "num_hidden_layers": 16,
                "num_attention_heads": 12,
                "num_key_value_heads": 12,
                "head_dim": 64,
                "hidden_activation": "gelu_pytorch_tanh",
                "rms_norm_eps": 1e-6,
                "rope_theta": 100,
                "patch_size": 16,
                "pooling_kernel_size": 3,
                "position_embedding_size": 10240,
                "max_soft_tokens": 280,
                "boi_token_id": 255999,
                "image_token_id": 258880,
                "eoi_token_id": 258882,
            })
        },
        refused: &[
            ("use_clipped_linears", "the tower's projections cannot be clamped"),
            ("attention_bias", "the tower's projections have no biases"),
        ],
        norms: Norms { value: true, offset: 0.0, ..GEMMA3.norms },
        scales: Scales { scores: Factor::Fixed(1.0), ..GEMMA3.scales },
        sliding: None,
        ..GEMMA3
    },
    module: "vision_tower",
    projection: "embed_vision.embedding_projection.weight",
    patch_projection: "patch_embedder.input_proj.weight",
    positions: "patch_embedder.position_embedding_table",
    layers: "encoder",
    standardization: ["std_bias", "std_scale"],
    weight_suffix: ".linear.weight",
});

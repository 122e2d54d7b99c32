use serde_json::json;

use super::{
    AttentionGate, Blueprint, Delta, DeltaInputs, DraftHead, Norms, PlainTower, Rotation, Tower,
    qwen3::QWEN3,
};

pub(super) const QWEN3_5: Blueprint = Blueprint {
    model_type: "qwen3_5_text",
    multimodal_type: Some("qwen3_5"),
    defaults: || {
        json!({
            "vocab_size": 248320,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 32,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 32768,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000,
            "partial_rotary_factor": 0.25,
            "full_attention_interval": 4,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
        })
    },
    norms: Norms { offset: 1.0, ..QWEN3.norms },
    sliding: None,
    attention_gate: Some(AttentionGate::AmongQueries("attn_output_gate")),
    rotation: Rotation { sections: Some(("mrope_section", [11, 11, 10])), ..QWEN3.rotation },
    delta: Some(QWEN3_5_DELTA),
    tower: Some(&TOWER),
    draft_head: Some(DraftHead {
        module: Some("mtp"),
        embedding_norm: "pre_fc_norm_embedding",
        feature_norm: "pre_fc_norm_hidden",
        entry: "fc",
        final_norm: "norm",
    }),
    ..QWEN3
};

pub(super) const QWEN3_5_DELTA: Delta = Delta {
    attention_every: "full_attention_interval",
    inputs: DeltaInputs::ByKind {
        vectors: "linear_attn.in_proj_qkv",
        gate: "linear_attn.in_proj_z",
        strength: "linear_attn.in_proj_b",
        step: "linear_attn.in_proj_a",
    },
    convolution: "linear_attn.conv1d.weight",
    log_rates: "linear_attn.A_log",
    step_biases: "linear_attn.dt_bias",
    norm: "linear_attn.norm",
    output: "linear_attn.out_proj",
};

const TOWER: Tower = Tower::Plain(PlainTower {
    defaults: || {
        json!({
            "depth": 27,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "hidden_act": "gelu_pytorch_tanh",
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "num_position_embeddings": 2304,
            "vision_start_token_id": 248053,
            "image_token_id": 248056,
            "vision_end_token_id": 248054,
            "size": { "shortest_edge": 65536, "longest_edge": 16777216 },
            "image_mean": [0.5, 0.5, 0.5],
            "image_std": [0.5, 0.5, 0.5],
        })
    },
    modules: &["model.visual", "visual", "vision_tower"],
    patch_projection: "patch_embed.proj",
    positions: "pos_embed",
    layers: "blocks",
    merger: ["merger.norm", "merger.linear_fc1", "merger.linear_fc2"],
    attention: ["norm1", "attn.qkv", "attn.proj"],
    mlp: ["norm2", "mlp.linear_fc1", "mlp.linear_fc2"],
});

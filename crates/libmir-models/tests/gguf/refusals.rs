use serde_json::json;

use crate::support::{Draft, KEY_COUNT, TENSOR_COUNT, assert_refused};

const MATRIX: &str = "blk.0.attn_q.weight";
/// Where a matrix has these, behind its name.
const COLUMNS: usize = 4;
const ROWS: usize = 12;
const TYPE: usize = 20;
const OFFSET: usize = 24;

#[test]
fn broken_containers() {
    let file = || Draft::of_model("qwen3");
    let field = |offset, number: u64| file().with_field(MATRIX, offset, &number.to_le_bytes());
    let cases = [
        (file().with_bytes(0, b"GGML"), "does not start as a GGUF file does"),
        (file().with_bytes(0, b"version https://git-lfs"), "is a Git LFS pointer"),
        (file().with_bytes(4, &[1]), "GGUF version 1"),
        (file().with_bytes(4, &3_u32.to_be_bytes()), "big-endian"),
        (file().with_bytes(TENSOR_COUNT, &[255; 8]), "tensors, over the limit"),
        (file().with_bytes(KEY_COUNT, &[255; 8]), "keys, over the limit"),
        (file().with_field("qwen3.block_count", 0, &[13]), "has the unknown type 13"),
        (file().with_keys(&json!({ "nested": [[1]] })), "`nested` is a list of lists"),
        (file().with_keys(&json!({ "general.alignment": 0 })), "`general.alignment` must be"),
        (file().renamed("qwen3.attention.key_length", "qwen3.rope.dimension_count"), "twice"),
        (file().renamed(MATRIX, "blk.1.attn_q.weight"), "`blk.1.attn_q.weight` twice"),
        (file().renamed(MATRIX, "blk.0.attn\nq.weight"), "there is no name"),
        (file().with_field(MATRIX, 0, &[5]), "has 5 dimensions"),
        (field(COLUMNS, 48), "which Q5_0 cannot have"),
        (field(ROWS, 0), "which Q5_0 cannot have"),
        (field(ROWS, u64::MAX), "is truncated"),
        (field(OFFSET, u64::MAX), "is truncated"),
        (field(ROWS, 32), "has shape [32, 64], but the configuration implies [96, 64]"),
        (file().with_field(MATRIX, TYPE, &[35]), "`blk.0.attn_q.weight` has type TQ2_0"),
        (file().with_field(MATRIX, TYPE, &[99]), "has type number 99"),
        (file().renamed(MATRIX, "blk.0.attn_z.weight"), "`blk.0.attn_z.weight` is not supported"),
        (
            file().renamed(MATRIX, "blk.7.attn_q.weight"),
            "layers.0.self_attn.q_proj.weight` is missing",
        ),
    ];
    for (file, cause) in cases {
        assert_refused(file.open(), cause);
    }
}

#[test]
fn settings_that_are_missing_or_not_followed() {
    let cases = [
        ("qwen3", json!({ "general.architecture": "mamba2" }), "\"mamba2\" is not supported"),
        ("qwen3", json!({ "general.architecture": null }), "`general.architecture` must be"),
        ("qwen3", json!({ "qwen3.embedding_length": null }), "`qwen3.embedding_length` must be"),
        ("qwen3", json!({ "qwen3.attention.head_count": "4" }), "must be a number"),
        ("qwen3", json!({ "qwen3.attention.head_count_kv": [1] }), "a list of 2 layers"),
        ("qwen3", json!({ "qwen3.attention.layer_norm_rms_epsilon": null }), "`rms_norm_eps`"),
        ("qwen3", json!({ "qwen3.attention.causal": false }), "attention must be causal"),
        ("qwen3", json!({ "qwen3.attn_logit_softcapping": 50 }), "only the final logits"),
        ("qwen3", json!({ "qwen3.rope.scaling.type": "dynamic" }), "\"dynamic\" is not supported"),
        ("qwen3", json!({ "qwen3.nextn_predict_layers": 2 }), "from 0 to 1"),
        ("qwen3-moe", json!({ "qwen3moe.expert_used_count": null }), "`num_experts_per_tok`"),
        ("qwen3-moe", json!({ "qwen3moe.expert_count": 1024 }), "experts that a tensor stacks"),
        ("qwen3-moe", json!({ "qwen3moe.expert_count": null }), "`num_experts` must be"),
        ("qwen3", json!({ "qwen3.block_count": 1000 }), "layers that are stored"),
        ("qwen3", json!({ "qwen3.attention.head_count": 1000 }), "too small for 2 layers"),
        ("qwen3.5", json!({ "qwen35.ssm.group_count": 3 }), "contradicts the file's metadata"),
        ("mixtral", json!({ "llama.rope.dimension_count": 8 }), "turns whole heads"),
        ("granite", json!({ "granite.rope.scaling.finetuned": false }), "must have RoPE"),
        ("glm4", json!({ "glm4.rope.dimension_sections": [2, 1, 1] }), "of text alone"),
        ("deepseek-v3", json!({ "deepseek2.expert_gating_func": 1 }), "only 2, the sigmoid"),
        ("deepseek-v3", json!({ "deepseek2.attention.temperature_scale": 0.1 }), "do not grow"),
    ];
    for (model, keys, cause) in cases {
        assert_refused(Draft::of_model(model).with_keys(&keys).open(), cause);
    }
}

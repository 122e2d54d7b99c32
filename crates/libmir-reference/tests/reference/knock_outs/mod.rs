//! A fixture proves a feature only if it fails without it, even at the tolerance of BF16 kernels.

mod mixers;

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::support::{Fixture, logits_in_chunks};

/// The multiple of a fixture's `bf16_error` that a GPU is allowed.
const GPU_TOLERANCE: f32 = 2.5;

fn assert_fails(fixture: &Fixture, changed: &Path, change: &str) {
    let error = fixture.error(&logits_in_chunks(changed, &fixture.tokens, usize::MAX));
    let (name, tolerance) = (fixture.folder.display(), GPU_TOLERANCE * fixture.bf16_error);
    assert!(error > tolerance, "{name} hardly notices {change}: {error} is within {tolerance}");
}

/// Tries each `(JSON pointer, value)` on its own.
fn knock_out_settings<const N: usize>(name: &str, changes: [(&str, Value); N]) {
    let fixture = Fixture::open(name);
    for (pointer, value) in changes {
        let copy = fixture.copy();
        let path = copy.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        config.pointer_mut(parent).unwrap()[key] = value;
        fs::write(path, config.to_string()).unwrap();
        assert_fails(&fixture, copy.path(), pointer);
    }
}

/// Sets all tensors with each suffix to one 16-bit pattern.
fn knock_out_tensors(name: &str, suffixes: &[&str], neutral: u16) {
    let fixture = Fixture::open(name);
    for suffix in suffixes {
        let copy = fixture
            .with_tensors(suffix, |bytes| bytes.as_chunks_mut().0.fill(neutral.to_le_bytes()));
        assert_fails(&fixture, copy.path(), suffix);
    }
}

#[test]
fn rope_theta() {
    knock_out_settings("llama", [("/rope_parameters/rope_theta", json!(10000))]);
    knock_out_settings("gemma3", [("/rope_parameters/sliding_attention/rope_theta", json!(5000))]);
    knock_out_settings("gemma3-pattern", [("/rope_local_base_freq", json!(2000))]);
}

#[test]
fn linear_and_partial_rope() {
    knock_out_settings("llama-biases-f16", [("/rope_scaling", json!(null))]);
    knock_out_settings("gemma3", [("/rope_parameters/full_attention/factor", json!(1))]);
    knock_out_settings(
        "llama-partial-rope",
        [("/rope_parameters/partial_rotary_factor", json!(1))],
    );
}

#[test]
fn llama3_rope() {
    knock_out_settings(
        "llama-tied-llama3",
        [
            ("/rope_scaling", json!(null)),
            ("/rope_scaling/rope_type", json!("linear")),
            ("/rope_scaling/high_freq_factor", json!(1)),
        ],
    );
}

#[test]
fn yarn_rope() {
    knock_out_settings(
        "qwen2-yarn",
        [("/rope_scaling", json!(null)), ("/rope_scaling/attention_factor", json!(1))],
    );
    knock_out_settings(
        "qwen3-yarn",
        [
            ("/rope_parameters/beta_fast", json!(null)),
            ("/rope_parameters/beta_slow", json!(null)),
            ("/rope_parameters/truncate", json!(true)),
            ("/rope_parameters/attention_factor", json!(null)),
        ],
    );
}

#[test]
fn a_window_that_is_off_by_one() {
    knock_out_settings(
        "mistral-sharded",
        [("/sliding_window", json!(12)), ("/sliding_window", json!(14))],
    );
    knock_out_settings("gemma3", [("/sliding_window", json!(17))]);
}

#[test]
fn the_choice_of_sliding_layers() {
    knock_out_settings("qwen2-yarn", [("/use_sliding_window", json!(true))]);
    knock_out_settings(
        "qwen2-sliding-f32",
        [("/use_sliding_window", json!(false)), ("/max_window_layers", json!(0))],
    );
    knock_out_settings("qwen3-sliding", [("/layer_types", json!(null))]);
    knock_out_settings("gemma3-pattern", [("/sliding_window_pattern", json!(2))]);
}

#[test]
fn the_defaults_of_a_sparse_text_config() {
    knock_out_settings(
        "gemma3-multimodal",
        [
            ("/text_config/sliding_window_pattern", json!(7)),
            ("/text_config/rope_local_base_freq", json!(1e6)),
        ],
    );
}

#[test]
fn softcap_and_score_scale() {
    knock_out_settings(
        "gemma3",
        [("/final_logit_softcapping", json!(null)), ("/query_pre_attn_scalar", json!(256))],
    );
}

#[test]
fn activation_and_epsilon() {
    knock_out_settings("gemma3", [("/hidden_activation", json!("silu"))]);
    knock_out_settings("llama-biases-f16", [("/rms_norm_eps", json!(1e-6))]);
}

#[test]
fn biases() {
    let modules = ["q", "v", "o", "gate", "up", "down"].map(|name| format!(".{name}_proj.bias"));
    knock_out_tensors("llama-biases-f16", &modules.each_ref().map(String::as_str), 0);
    knock_out_tensors("qwen2-yarn", &["k_proj.bias"], 0);
    knock_out_settings("qwen3-sliding", [("/attention_bias", json!(false))]);
}

#[test]
fn plain_norms() {
    let one = libmir_models::bf16::ONE.to_bits();
    knock_out_tensors(
        "llama",
        &["input_layernorm.weight", "post_attention_layernorm.weight", "model.norm.weight"],
        one,
    );
    knock_out_tensors("qwen3-sliding", &["q_norm.weight", "k_norm.weight"], one);
}

#[test]
fn gemma_norms() {
    let norms = [
        "post_attention_layernorm.weight",
        "pre_feedforward_layernorm.weight",
        "post_feedforward_layernorm.weight",
        "k_norm.weight",
    ];
    knock_out_tensors("gemma3", &norms, 0);
}

#[test]
fn offsets_of_affine_codes() {
    knock_out_tensors("mlx-affine4-f16", &["biases"], 0);
    knock_out_tensors("awq-4bit", &["qzeros"], 0x8888);
    knock_out_tensors("compressed-int4-asymmetric", &["weight_zero_point"], 0x8888);
    let version = ("/quantization_config/checkpoint_format", json!("gptq_v2"));
    knock_out_settings("gptq-4bit-desc-act", [version]);
}

#[test]
fn scattered_groups() {
    let fixture = Fixture::open("gptq-4bit-desc-act");
    let copy = fixture.with_tensors("g_idx", |bytes| {
        bytes.as_chunks_mut().0.sort_by_key(|group| u32::from_le_bytes(*group));
    });
    assert_fails(&fixture, copy.path(), "g_idx");
}

#[test]
fn selection_and_weighting_of_experts() {
    knock_out_settings("mixtral", [("/num_experts_per_tok", json!(3))]);
    knock_out_settings("qwen3-moe", [("/norm_topk_prob", json!(true))]);
    knock_out_settings("qwen3-moe-stacked", [("/norm_topk_prob", json!(false))]);
}

#[test]
fn granite_multipliers() {
    let keys = [
        "/embedding_multiplier",
        "/attention_multiplier",
        "/residual_multiplier",
        "/logits_scaling",
    ];
    for name in ["granite", "granite-moe"] {
        knock_out_settings(name, keys.map(|key| (key, json!(null))));
    }
}

#[test]
fn gpt_oss_clamp_sinks_and_biases() {
    for name in ["gpt-oss", "gpt-oss-mxfp4"] {
        knock_out_settings(name, [("/swiglu_limit", json!(1000)), ("/sliding_window", json!(10))]);
        knock_out_tensors(
            name,
            &["sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias"],
            0,
        );
    }
}

#[test]
fn gemma_4_scales_and_norms() {
    let one = libmir_models::bf16::ONE.to_bits();
    let tensors = [
        "layer_scalar",
        "router.scale",
        "router.per_expert_scale",
        "post_feedforward_layernorm_1.weight",
        "pre_feedforward_layernorm_2.weight",
        "post_feedforward_layernorm_2.weight",
    ];
    knock_out_tensors("gemma4-routed-multimodal", &tensors, one);
    knock_out_settings(
        "gemma4-routed-multimodal",
        [
            ("/text_config/enable_moe_block", json!(false)),
            ("/text_config/final_logit_softcapping", json!(null)),
        ],
    );
}

#[test]
fn proportional_rope() {
    knock_out_settings(
        "gemma4",
        [
            ("/rope_parameters/full_attention/rope_type", json!("default")),
            ("/rope_parameters/full_attention/partial_rotary_factor", json!(1)),
        ],
    );
}

#[test]
fn the_settings_of_wrapped_decoders() {
    knock_out_settings(
        "mistral3",
        [("/text_config/rope_theta", json!(1e4)), ("/text_config/sliding_window", json!(20))],
    );
    knock_out_settings(
        "gemma4-unified",
        [
            ("/text_config/final_logit_softcapping", json!(null)),
            ("/text_config/sliding_window", json!(12)),
            ("/text_config/rope_parameters/full_attention/rope_type", json!("default")),
        ],
    );
    knock_out_tensors("gemma4-unified", &["layer_scalar"], libmir_models::bf16::ONE.to_bits());
}

#[test]
fn layers_without_rope() {
    knock_out_settings("smollm3", [("/no_rope_layer_interval", json!(5))]);
    knock_out_settings(
        "smollm3-sliding",
        [
            ("/no_rope_layers", json!([0, 0])),
            ("/no_rope_layers", json!([1, 0])),
            ("/use_sliding_window", json!(false)),
        ],
    );
}

#[test]
fn phi_3s_window_and_longrope() {
    knock_out_settings("phi3", [("/sliding_window", json!(15))]);
    knock_out_settings(
        "phi3-longrope",
        [
            ("/rope_scaling/short_factor", json!(vec![1; 12])),
            ("/rope_scaling/attention_factor", json!(1)),
        ],
    );
}

#[test]
fn the_norms_of_olmo_and_its_stretch_of_full_layers() {
    let norms = ["q_norm.weight", "k_norm.weight", "post_feedforward_layernorm.weight"];
    knock_out_tensors("olmo2", &norms, libmir_models::bf16::ONE.to_bits());
    knock_out_settings(
        "olmo3",
        [
            ("/rope_scaling", json!(null)),
            ("/sliding_window", json!(11)),
            ("/rope_theta", json!(1000)),
        ],
    );
}

#[test]
fn the_norms_biases_and_rope_of_glm_4() {
    let norms = ["post_self_attn_layernorm.weight", "post_mlp_layernorm.weight"];
    knock_out_tensors("glm4", &norms, libmir_models::bf16::ONE.to_bits());
    knock_out_tensors("glm4", &["q_proj.bias"], 0);
    knock_out_settings("glm4", [("/rope_parameters/partial_rotary_factor", json!(1))]);
}

#[test]
fn the_growth_of_ministrals_queries() {
    knock_out_settings(
        "ministral3",
        [
            ("/text_config/rope_parameters/llama_4_scaling_beta", json!(0)),
            ("/text_config/rope_parameters/mscale_all_dim", json!(null)),
        ],
    );
}

#[test]
fn the_scales_gates_and_layers_of_muse_glimmer() {
    knock_out_tensors(
        "muse-glimmer",
        &["self_attn.gate_proj.weight", "post_attention_layernorm.weight"],
        0,
    );
    knock_out_settings(
        "muse-glimmer",
        [
            ("/text_config/qk_scale_factor", json!(0.5)),
            ("/text_config/output_multiplier", json!(1)),
            ("/text_config/final_logit_softcapping", json!(20)),
            ("/text_config/post_norm_eps", json!(1e-5)),
            ("/text_config/sliding_window", json!(10)),
            ("/text_config/layer_rope_theta", json!(vec![200; 5])),
        ],
    );
}

#[test]
fn each_part_of_a_layers_own_input() {
    let name = "gemma4-layer-inputs";
    knock_out_tensors(
        name,
        &[
            "embed_tokens_per_layer.weight",
            "per_layer_model_projection.weight",
            "per_layer_input_gate.weight",
        ],
        0,
    );
    let factors =
        ["per_layer_projection_norm.weight", "post_per_layer_input_norm.weight", "layer_scalar"];
    knock_out_tensors(name, &factors, libmir_models::bf16::ONE.to_bits());
}

#[test]
fn the_biases_groups_and_scales_of_sigmoid_routers() {
    for name in ["deepseek-v3", "glm4-moe", "glm4-moe-lite"] {
        knock_out_tensors(name, &["e_score_correction_bias", "shared_experts.up_proj.weight"], 0);
        knock_out_settings(
            name,
            [("/routed_scaling_factor", json!(1)), ("/norm_topk_prob", json!(false))],
        );
    }
    knock_out_settings("deepseek-v3", [("/topk_group", json!(4)), ("/n_group", json!(3))]);
    knock_out_settings("deepseek-v3-plain-queries", [("/norm_topk_prob", json!(true))]);
    knock_out_tensors("minimax-m2", &["e_score_correction_bias"], 0);
}

#[test]
fn the_heads_of_glm_4_moe_and_minimax() {
    for name in ["glm4-moe", "minimax-m2"] {
        knock_out_tensors(
            name,
            &["q_norm.weight", "k_norm.weight"],
            libmir_models::bf16::ONE.to_bits(),
        );
        knock_out_settings(name, [("/rope_parameters/partial_rotary_factor", json!(1))]);
    }
}

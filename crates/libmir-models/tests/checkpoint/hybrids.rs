//! Models in which most layers follow the gated delta rule.

use libmir_models::{Checkpoint, Encoding, Error};
use serde_json::{Value, json};

use crate::support::{Folder, Tensor, assert_mentions, fixture, random, spec, values};

const CONVOLUTION: &str = "model.language_model.layers.0.linear_attn.conv1d.weight";

/// The modules of the first and last layers' matrices that stay dense.
fn dense_modules(checkpoint: &Checkpoint) -> Vec<&str> {
    let layers = &checkpoint.spec().layers;
    let weights =
        [&layers[0], &layers[layers.len() - 1]].into_iter().flat_map(|it| it.projections());
    let dense =
        weights.filter(|it| checkpoint.matrix(&it.weight).unwrap().encoding() == Encoding::Dense);
    let mut modules: Vec<_> = dense.filter_map(|it| it.weight.name.rsplit('.').nth(1)).collect();
    modules.sort_unstable();
    modules.dedup();
    modules
}

fn quantized_as(settings: Value) -> Checkpoint {
    let text_config = json!({"num_hidden_layers": 4, "num_experts": 8});
    let config = json!({
        "model_type": "qwen3_5_moe", "text_config": text_config, "quantization_config": settings,
    });
    random(&config, 0).unwrap()
}

#[test]
fn the_published_shapes_have_the_parameters_that_transformers_counts() {
    for (name, parameters) in [
        ("qwen3.5-9b", 8_953_803_264),
        ("qwen3.5-27b", 26_895_998_464),
        ("qwen3.5-35b-a3b", 34_660_610_688),
    ] {
        let checkpoint = Checkpoint::random(format!("../../bench/shapes/{name}"), 0).unwrap();
        assert_eq!(checkpoint.spec().parameter_count(), parameters, "{name}");
    }
}

#[test]
fn settings_that_are_not_implemented_or_at_odds_are_refused_by_name() {
    for (key, value) in [
        ("linear_conv_kernel_dim", json!(5)),
        ("output_gate_type", json!("sigmoid")),
        ("hidden_act", json!("gelu_pytorch_tanh")),
        ("attn_output_gate", json!(false)),
        ("layer_types", json!(["sliding_attention"])),
        ("layer_types", json!(["linear_attention"])),
        ("full_attention_interval", json!(0)),
        ("linear_num_value_heads", json!(24)),
    ] {
        for family in ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"] {
            let refusal = spec(family, json!({key: value})).unwrap_err().to_string();
            assert_mentions(&refusal, &[key, &value.to_string()]);
        }
    }
}

#[test]
fn settings_that_mean_nothing_for_text_change_nothing() {
    let rope = json!({"mrope_interleaved": true, "mrope_section": [11, 11, 10]});
    let text = json!({"output_gate_type": "swish", "rope_parameters": rope});
    let wrapped = spec("qwen3_5", json!({"text_config": text})).unwrap();
    assert_eq!(wrapped, spec("qwen3_5", json!({})).unwrap());
}

#[test]
fn a_wrapped_decoder_leaves_its_draft_head_and_tower_alone() {
    let folder = Folder::copy_of("qwen3.5").edit_tensors(|tensors| {
        assert!(tensors.iter().any(|tensor| tensor.name.starts_with("model.visual.")));
        for name in ["mtp.fc.weight", "mtp.layers.0.input_layernorm.weight"] {
            tensors.push(Tensor { name: name.into(), ..tensors[0].clone() });
        }
    });
    let checkpoint = folder.open().unwrap();
    assert_eq!(checkpoint.ignored_tensors(), [""; 0]);
}

#[test]
fn a_wrapped_decoder_whose_tower_is_not_known_takes_no_image() {
    let error = Folder::copy_of("muse-glimmer").open().unwrap().with_vision().unwrap_err();
    assert!(matches!(error, Error::NoVision { .. }));
    assert_mentions(&error.to_string(), &["muse_glimmer", "no images"]);
}

#[test]
fn a_convolution_of_another_shape_is_refused() {
    let folder = Folder::copy_of("qwen3.5").edit_tensor(CONVOLUTION, |it| it.shape.swap(0, 2));
    assert_mentions(&folder.refusal(), &[CONVOLUTION, "[4, 1, 192]", "[192, 1, 4]"]);
}

#[test]
fn quantizing_keeps_gates_and_routers_dense() {
    let quantized = |name| {
        Checkpoint::open(fixture(name)).unwrap().quantize("affine4-row".parse().unwrap()).unwrap()
    };
    let gates = ["gate", "in_proj_a", "in_proj_b", "shared_expert_gate"];
    assert_eq!(dense_modules(&quantized("qwen3.5-moe")), gates);
    assert_eq!(
        dense_modules(&quantized("qwen3-next")),
        ["gate", "in_proj_ba", "shared_expert_gate"]
    );

    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    assert_eq!(dense_modules(&quantized_as(fp8)), gates);
}

#[test]
fn the_exclusions_of_the_official_gptq_leave_only_the_routed_experts() {
    let rules = json!({"-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}});
    let checkpoint = quantized_as(json!({"quant_method": "gptq", "bits": 4, "dynamic": rules}));
    for matrix in checkpoint.spec().matrices() {
        let is_dense = checkpoint.matrix(matrix).unwrap().encoding() == Encoding::Dense;
        assert_eq!(is_dense, !matrix.name.contains(".experts."), "{}", matrix.name);
    }
}

#[test]
fn a_share_of_a_weight_has_that_weights_values_in_every_dialect() {
    for name in [
        "awq-4bit",
        "gptq-3bit",
        "gptq-4bit-desc-act",
        "modelopt-nvfp4",
        "compressed-int4-asymmetric",
    ] {
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        let whole = checkpoint.matrix(&checkpoint.spec().layers[0].mixer.output().weight).unwrap();
        let (share, columns) = (whole.view(10..37).unwrap(), whole.columns());
        assert_ne!(share.encoding(), Encoding::Dense, "{name}");
        assert_eq!(values(share), values(whole)[10 * columns..37 * columns], "{name}");
    }
}

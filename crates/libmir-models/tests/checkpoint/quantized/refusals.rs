//! Every refusal comes at load, and names a tensor.

use std::fs;

use libmir_models::{Checkpoint, Error};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::synthetic::{UP, model, part};
use crate::support::{CONFIG, Folder, WEIGHTS, assert_mentions, fixture};

const DOWN: &str = "model.layers.0.mlp.down_proj";
/// The one group of `compressed-int4`.
const GROUP: &str = "/config_groups/config_group_0";
/// A fixture of each layout, with every tensor that its modules need.
const PARTS: [(&str, &[&str]); 10] = [
    ("mlx-affine4-f16", &["weight", "scales", "biases"]),
    ("mlx-mxfp8", &["weight", "scales"]),
    ("modelopt-nvfp4", &["weight", "weight_scale", "weight_scale_2"]),
    ("modelopt-fp8", &["weight", "weight_scale"]),
    ("compressed-nvfp4", &["weight_packed", "weight_scale", "weight_global_scale"]),
    ("compressed-int4-asymmetric", &["weight_packed", "weight_scale", "weight_zero_point"]),
    ("compressed-fp8-block", &["weight", "weight_scale"]),
    ("awq-4bit", &["qweight", "qzeros", "scales"]),
    ("gptq-4bit-desc-act", &["qweight", "qzeros", "scales", "g_idx"]),
    ("fp8-block", &["weight", "weight_scale_inv"]),
];

fn for_each_part(damage: impl Fn(Folder, &str) -> Folder, expected: &str) {
    for (fixture, parts) in PARTS {
        for name in parts.iter().map(|part| format!("{DOWN}.{part}")) {
            assert_mentions(
                &damage(Folder::copy_of(fixture), &name).refusal(),
                &[&format!("`{name}`"), expected],
            );
        }
    }
}

/// Sets the setting at a JSON pointer below the quantization's section.
fn with_setting(fixture: &str, pointer: &str, value: Value) -> Folder {
    Folder::copy_of(fixture).edit_json(CONFIG, |config| {
        let section =
            if fixture.starts_with("mlx") { "quantization" } else { "quantization_config" };
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        config[section].pointer_mut(parent).unwrap()[key] = value;
    })
}

fn weights(key: &str) -> String {
    format!("{GROUP}/weights/{key}")
}

#[test]
fn a_missing_tensor() {
    for_each_part(Folder::without_tensor, "missing");
}

#[test]
fn a_wrong_shape() {
    let double = |folder: Folder, name: &str| {
        folder.edit_tensor(name, |tensor| {
            tensor.bytes = tensor.bytes.repeat(2);
            tensor.shape.resize(tensor.shape.len().max(1), 1);
            tensor.shape[0] *= 2;
        })
    };
    for_each_part(double, "has shape");
}

#[test]
fn a_wrong_type() {
    let widen = |folder: Folder, name: &str| {
        folder.edit_tensor(name, |tensor| {
            tensor.bytes = vec![0; 8 * tensor.shape.iter().product::<usize>()];
            tensor.dtype = Dtype::F64;
        })
    };
    for_each_part(widen, "has type F64");
}

#[test]
fn settings_that_are_not_implemented() {
    for (fixture, pointer, value) in [
        ("awq-4bit", "/quant_method".into(), json!("bitsandbytes")),
        ("awq-4bit", "/version".into(), json!("gemv")),
        ("awq-4bit", "/bits".into(), json!(8)),
        ("awq-4bit", "/group_size".into(), json!(48)),
        ("gptq-4bit-desc-act", "/checkpoint_format".into(), json!("marlin")),
        ("gptq-4bit-desc-act", "/group_size".into(), json!(16)),
        ("fp8-block", "/fmt".into(), json!("e5m2")),
        ("fp8-block", "/weight_block_size".into(), json!([0, 128])),
        ("mlx-affine4-f16", "/bits".into(), json!(7)),
        ("mlx-affine4-f16", "/mode".into(), json!("nf4")),
        ("mlx-nvfp4", "/group_size".into(), json!(32)),
        ("modelopt-nvfp4", "/quant_algo".into(), json!("NVFP4_AWQ")),
        ("compressed-int4", format!("{GROUP}/format"), json!("marlin-24")),
        ("compressed-int4", "/transform_config".into(), json!({"config_groups": {}})),
        ("compressed-int4", "/sparsity_config".into(), json!({"format": "sparse-24-bitmask"})),
        ("compressed-int4", "/ignore".into(), json!(["re:("])),
        ("compressed-int4", weights("strategy"), json!("attn_head")),
        ("compressed-int4", weights("type"), json!("posit")),
    ] {
        let key = pointer.rsplit('/').next().unwrap();
        let refusal = with_setting(fixture, &pointer, value.clone()).refusal();
        assert_mentions(&refusal, &["tensor `model.", key, &value.to_string()]);
    }
}

#[test]
fn an_unknown_method_is_refused_before_the_weights_are_there() {
    let folder = with_setting("awq-4bit", "/quant_method", json!("hqq"));
    fs::remove_file(folder.path(WEIGHTS)).unwrap();
    assert_mentions(&folder.refusal(), &["hqq", "awq, compressed-tensors"]);
}

#[test]
fn settings_that_contradict_the_tensors() {
    for (fixture, pointer, value, tensor) in [
        ("mlx-affine4-f16", "/bits", 8, "embed_tokens.weight"),
        ("mlx-affine4-f16", "/group_size", 32, "embed_tokens.scales"),
        ("gptq-4bit-desc-act", "/bits", 2, "q_proj.qweight"),
        ("compressed-int4", &weights("group_size"), 64, "q_proj.weight_scale"),
    ] {
        let refusal = with_setting(fixture, pointer, value.into()).refusal();
        assert_mentions(&refusal, &[tensor, "has shape", "implies"]);
    }
}

#[test]
fn an_index_whose_groups_are_uneven_or_out_of_range() {
    let name = format!("{DOWN}.g_idx");
    for byte in [0, 0xff] {
        let folder = Folder::copy_of("gptq-4bit-desc-act")
            .edit_tensor(&name, |index| index.bytes.fill(byte));
        assert_mentions(&folder.refusal(), &[&name, "groups"]);
    }
}

#[test]
fn a_global_scale_that_divides_by_zero() {
    let name = format!("{DOWN}.weight_global_scale");
    let folder =
        Folder::copy_of("compressed-nvfp4").edit_tensor(&name, |scale| scale.bytes.fill(0));
    assert_mentions(&folder.refusal(), &[&name, "is 0"]);
}

#[test]
fn plain_values_beside_scales() {
    let name = format!("{DOWN}.weight");
    let folder = Folder::copy_of("fp8-block").edit_tensor(&name, |weight| {
        (weight.dtype, weight.bytes) = (Dtype::BF16, weight.bytes.repeat(2))
    });
    assert_mentions(&folder.refusal(), &[&name, "BF16", "F8_E4M3"]);
}

#[test]
fn a_short_group_of_fp4() {
    let parts = vec![part("weight", Dtype::U32, &[1, 5], &[0; 5])];
    let refusal = model([1, 40], json!({"mode": "mxfp4", "bits": 4}), parts).refusal();
    assert_mentions(&refusal, &[UP, "40 columns", "mxfp4"]);
}

#[test]
fn codes_are_read_only_where_there_are_some() {
    let checkpoint = Checkpoint::open(fixture("compressed-int4")).unwrap();
    let read = |name: &str, rows| checkpoint.tensor(name).unwrap().read_quantized(rows);
    assert!(matches!(read("lm_head.weight", 0..1), Err(Error::NotQuantized { .. })));
    assert!(matches!(read(&format!("{DOWN}.weight"), 0..129), Err(Error::OutOfRange { .. })));
    assert_eq!(read(&format!("{DOWN}.weight"), 128..128).unwrap(), Default::default());
    let matrix = checkpoint.tensor(&format!("{DOWN}.weight")).unwrap();
    let no_room = matrix.read_quantized_into(0..1, Default::default());
    assert!(matches!(no_room, Err(Error::OutputLength { actual: 0, .. })));
}

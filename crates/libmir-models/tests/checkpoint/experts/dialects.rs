//! Each tool's quantized MLP, moved into the middle one of three experts, keeps its values.

use libmir_models::{Checkpoint, InputScale, MlpSpec};
use safetensors::Dtype;
use serde_json::json;

use super::routed;
use crate::support::{CONFIG, Folder, Tensor, fixture, values};

const LAYER: &str = "model.layers.0";
const EXPERTS: usize = 3;
const DIALECTS: [&str; 14] = [
    "awq-4bit",
    "compressed-fp8-block",
    "compressed-fp8-channel",
    "compressed-int4-asymmetric",
    "compressed-mxfp4",
    "compressed-nvfp4",
    "gptq-3bit",
    "gptq-4bit-desc-act",
    "llama",
    "mlx-affine4-f16",
    "mlx-mxfp8",
    "mlx-nvfp4",
    "modelopt-fp8",
    "modelopt-nvfp4",
];

/// The first layer of a Llama as a Mixtral. `store` turns the MLP's tensors into the experts'.
fn as_mixtral(name: &str, store: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>) -> Folder {
    let hidden_size = Checkpoint::open(fixture(name)).unwrap().spec().hidden_size;
    let folder = Folder::copy_of(name).edit_json(CONFIG, |config| {
        config["model_type"] = json!("mixtral");
        config["num_hidden_layers"] = json!(1);
        config["num_local_experts"] = json!(EXPERTS);
    });
    folder.edit_tensors(|tensors| {
        let prefix = format!("{LAYER}.mlp.");
        let mlp = tensors.extract_if(.., |tensor| tensor.name.starts_with(&prefix));
        let mlp = mlp.map(|tensor| Tensor { name: tensor.name[prefix.len()..].into(), ..tensor });
        let experts = store(mlp.collect());
        tensors.extend(experts);
        tensors.push(Tensor {
            name: format!("{prefix}gate.weight"),
            dtype: Dtype::BF16,
            shape: vec![EXPERTS, hidden_size],
            bytes: vec![0; 2 * EXPERTS * hidden_size],
        });
    })
}

/// A tensor's bytes for each expert. The outer two have their matrices zeroed.
fn entries(tensor: &Tensor) -> [Vec<u8>; EXPERTS] {
    let other =
        if tensor.shape.len() > 1 { vec![0; tensor.bytes.len()] } else { tensor.bytes.clone() };
    [other.clone(), tensor.bytes.clone(), other]
}

fn separate(mlp: Vec<Tensor>) -> Vec<Tensor> {
    let copies = mlp.iter().flat_map(|tensor| {
        entries(tensor).into_iter().enumerate().map(|(expert, bytes)| Tensor {
            name: format!("{LAYER}.mlp.experts.{expert}.{}", tensor.name),
            bytes,
            ..tensor.clone()
        })
    });
    copies.collect()
}

fn stack(tensor: &Tensor, name: String) -> Tensor {
    let shape = [&[EXPERTS], &tensor.shape[..]].concat();
    Tensor { name, dtype: tensor.dtype, shape, bytes: entries(tensor).concat() }
}

fn stacked(mlp: Vec<Tensor>) -> Vec<Tensor> {
    let name = |tensor: &Tensor| format!("{LAYER}.block_sparse_moe.switch_mlp.{}", tensor.name);
    mlp.iter().map(|tensor| stack(tensor, name(tensor))).collect()
}

fn fused(mlp: Vec<Tensor>) -> Vec<Tensor> {
    let fuse = |tensor: &Tensor| {
        let mut tensor = tensor.clone();
        if let Some(part) = tensor.name.strip_prefix("gate_") {
            let up = mlp.iter().find(|up| up.name == format!("up_{part}")).unwrap();
            tensor.bytes.extend(&up.bytes);
            tensor.shape[0] *= 2;
            tensor.name = format!("gate_up_{part}");
        }
        stack(&tensor, format!("{LAYER}.mlp.experts.{}", tensor.name.replace(".weight", "")))
    };
    mlp.iter().filter(|tensor| !tensor.name.starts_with("up_")).map(fuse).collect()
}

fn mlp_values(checkpoint: &Checkpoint, mlp: &MlpSpec) -> [Vec<f32>; 3] {
    mlp.projections().map(|projection| values(checkpoint.matrix(&projection.weight).unwrap()))
}

fn assert_keeps_values(name: &str, store: fn(Vec<Tensor>) -> Vec<Tensor>) {
    let dense = Checkpoint::open(fixture(name)).unwrap();
    let expected = mlp_values(&dense, dense.spec().layers[0].feed_forward.dense().unwrap());
    let checkpoint = as_mixtral(name, store).open().unwrap();
    let experts = &routed(checkpoint.spec(), 0).experts;
    let matches = experts.iter().map(|expert| mlp_values(&checkpoint, expert) == expected);
    assert_eq!(matches.collect::<Vec<_>>(), [false, true, false], "{name}");
}

#[test]
fn separate_experts_are_read_in_every_dialect() {
    DIALECTS.into_iter().for_each(|name| assert_keeps_values(name, separate));
}

#[test]
fn stacked_experts_are_read_in_every_dialect() {
    DIALECTS.into_iter().for_each(|name| assert_keeps_values(name, stacked));
}

#[test]
fn fused_experts_keep_the_scales_of_their_own_rows() {
    for name in ["llama", "compressed-fp8-channel", "compressed-int4", "compressed-mxfp4"] {
        assert_keeps_values(name, fused);
    }
}

#[test]
fn stacked_experts_take_the_largest_of_their_input_scales() {
    let name = format!("{LAYER}.block_sparse_moe.switch_mlp.down_proj.input_scale");
    let folder = as_mixtral("modelopt-fp8", stacked)
        .edit_tensor(&name, |it| it.bytes = bytemuck::cast_slice(&[1.0_f32, 3.0, 2.0]).into());
    let checkpoint = folder.open().unwrap();
    for expert in &routed(checkpoint.spec(), 0).experts {
        let scale = checkpoint.matrix(&expert.down.weight).unwrap().input_scale();
        assert_eq!(scale, Some(InputScale::Fixed(3.0)));
    }
}

#[test]
fn a_global_scale_serves_one_expert_or_the_whole_bank() {
    let gate = |scales: &[f32]| {
        let global = Tensor {
            name: format!("{LAYER}.block_sparse_moe.switch_mlp.gate_proj.global_scale"),
            dtype: Dtype::F32,
            shape: vec![scales.len()],
            bytes: bytemuck::cast_slice(scales).into(),
        };
        let folder = as_mixtral("mlx-nvfp4", |mlp| [stacked(mlp), vec![global]].concat());
        let checkpoint = folder.open().unwrap();
        values(checkpoint.matrix(&routed(checkpoint.spec(), 0).experts[1].gate.weight).unwrap())
    };
    let doubled: Vec<_> = gate(&[2688.0]).into_iter().map(|value| 2.0 * value).collect();
    assert_eq!(gate(&[1.0, 2.0 * 2688.0, 3.0]), doubled);
}

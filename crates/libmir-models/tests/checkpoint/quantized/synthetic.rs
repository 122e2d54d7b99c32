//! A one-layer model of zeros, whose `up_proj` has any shape and any tensors.

use bytemuck::Pod;
use libmir_models::{Checkpoint, Matrix};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Folder, Tensor, random};

pub const UP: &str = "model.layers.0.mlp.up_proj";

pub fn config([rows, columns]: [usize; 2], settings: Value) -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 1, "vocab_size": 3, "hidden_size": columns,
        "intermediate_size": rows, "num_attention_heads": 1, "num_key_value_heads": 1,
        "head_dim": 32,
        "quantization_config": settings,
    })
}

pub fn model(shape: [usize; 2], settings: Value, parts: Vec<Tensor>) -> Folder {
    let spec = random(&config(shape, Value::Null), 0).unwrap().spec().clone();
    let matrices = spec.matrices().map(|matrix| (&matrix.name, vec![matrix.rows, matrix.columns]));
    let vectors = spec.vectors().map(|vector| (&vector.name, vec![vector.len]));
    let zeros =
        (matrices.chain(vectors)).filter(|(name, _)| !name.starts_with(UP)).map(|(name, shape)| {
            let bytes = vec![0; 2 * shape.iter().product::<usize>()];
            Tensor { name: name.clone(), dtype: Dtype::BF16, shape, bytes }
        });
    Folder::with_config(&config(shape, settings))
        .edit_tensors(|tensors| tensors.extend(zeros.chain(parts)))
}

/// One of `up_proj`'s tensors.
pub fn part<T: Pod>(name: &str, dtype: Dtype, shape: &[usize], elements: &[T]) -> Tensor {
    let bytes = bytemuck::cast_slice(elements).into();
    Tensor { name: format!("{UP}.{name}"), dtype, shape: shape.into(), bytes }
}

pub fn up(checkpoint: &Checkpoint) -> Matrix<'_> {
    checkpoint.tensor(&format!("{UP}.weight")).unwrap()
}

/// A row-major table.
pub fn table<T>([rows, columns]: [usize; 2], at: impl Fn(usize, usize) -> T) -> Vec<T> {
    (0..rows * columns).map(|index| at(index / columns, index % columns)).collect()
}

/// A number of `bits` bits that has no pattern in its two arguments.
pub fn scramble(first: usize, second: usize, bits: usize) -> u32 {
    let mixed = ((first << 16 | second) as u32 + 1).wrapping_mul(0x9e37_79b9);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> (32 - bits)
}

pub fn compressed_tensors(format: &str, weights: Value) -> Value {
    json!({
        "quant_method": "compressed-tensors", "format": format,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    })
}

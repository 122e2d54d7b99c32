//! Holds every type to the values that the `gguf` package decodes.

use half::bf16;

use super::container::Container;
use crate::ggml::GgmlType;
use crate::quantized::Quantized;
use crate::weights::Tensor;
use crate::{Matrix, MatrixSpec};

const SHAPE: [usize; 2] = [2, 512];

/// The name and the tensor of each type, with its values.
fn samples() -> impl Iterator<Item = (&'static str, Tensor, Vec<f32>)> {
    let file = Container::open("../../fixtures/gguf/types.gguf".as_ref()).unwrap();
    let tensor = move |name: &str| file.tensors[name].tensor(SHAPE.into(), file.tensors[name].rows);
    GgmlType::names().into_iter().map(move |name| {
        let values = bytemuck::pod_collect_to_vec(tensor(&format!("{name}.values")).bytes());
        (name, tensor(name), values)
    })
}

fn read(matrix: Matrix) -> Vec<f32> {
    let mut values = vec![f32::NAN; matrix.rows() * matrix.columns()];
    matrix.read_f32(0..matrix.rows(), 0..matrix.columns(), &mut values).unwrap();
    values
}

#[test]
fn every_type_widens_to_its_values() {
    for (name, tensor, expected) in samples() {
        let matrix = Matrix::new(name, &tensor).unwrap();
        assert!(read(matrix) == expected, "{name}");

        let mut part = [bf16::NAN; 295];
        matrix.read_bf16(1..2, 5..300, &mut part).unwrap();
        let rounded = expected[SHAPE[1] + 5..].iter().map(|&value| bf16::from_f32(value));
        assert!(rounded.take(part.len()).eq(part), "{name}");
    }
}

#[test]
fn packed_types_keep_their_values() {
    let packed = samples().filter_map(|(name, tensor, expected)| {
        let quantized = Quantized::blocks(&MatrixSpec::new(name, SHAPE), &tensor)?;
        let matrix = Matrix::quantized(name, &quantized, false);
        assert!(read(matrix) == expected, "{name}");
        assert_eq!(matrix.packed_bytes(), tensor.bytes().len() as u64);
        Some(format!("{name}: {}", matrix.encoding()))
    });
    let expected = [
        "Q4_0: affine4-g32 (symmetric)",
        "Q4_1: affine4-g32",
        "Q5_0: affine5-g32 (symmetric)",
        "Q5_1: affine5-g32",
        "Q8_0: affine8-g32 (symmetric)",
        "MXFP4: mxfp4",
        "Q4_K: affine4-g32",
        "Q5_K: affine5-g32",
    ];
    assert_eq!(Vec::from_iter(packed), expected);
}

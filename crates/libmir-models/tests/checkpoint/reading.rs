use half::f16;
use libmir_models::{Checkpoint, Error, bf16};
use safetensors::Dtype;

use crate::support::{Folder, Tensor, WEIGHTS, fixture, values};

/// Wider than the conversion buffer, and large enough for several parallel tasks.
const SHAPE: [usize; 2] = [501, 601];

/// Exact in F16 and F32, and in need of rounding for BF16.
fn element(index: usize) -> f32 {
    (index % 2039) as f32 - 1000.0
}

/// A checkpoint whose tensor `extra` starts at an odd offset of its file.
fn unaligned(dtype: Dtype, bytes: Vec<u8>) -> Checkpoint {
    let extra = Tensor { name: "extra".into(), dtype, shape: SHAPE.into(), bytes };
    let folder = Folder::copy_of("llama").edit_tensors(|tensors| tensors.push(extra));
    let pad_header = |mut bytes: Vec<u8>| {
        let length = u64::from_le_bytes(*bytes.first_chunk().unwrap());
        bytes[..8].copy_from_slice(&(length + 1).to_le_bytes());
        bytes.insert(8 + length as usize, b' ');
        bytes
    };
    folder.edit(WEIGHTS, pad_header).open().unwrap()
}

fn assert_reads<const N: usize>(dtype: Dtype, encode: fn(f32) -> [u8; N], stored: fn(f32) -> f32) {
    let bytes = (0..SHAPE[0] * SHAPE[1]).flat_map(|index| encode(element(index))).collect();
    let checkpoint = unaligned(dtype, bytes);
    let matrix = checkpoint.tensor("extra").unwrap();
    for (rows, columns) in
        [(0..501, 0..601), (3..500, 7..590), (500..501, 600..601), (9..9, 0..5), (0..5, 9..9)]
    {
        let indices =
            rows.clone().flat_map(|row| columns.clone().map(move |column| row * SHAPE[1] + column));
        let expected: Vec<_> = indices.map(|index| stored(element(index))).collect();
        let (mut wide, mut narrow) =
            (vec![f32::NAN; expected.len()], vec![bf16::NAN; expected.len()]);
        matrix.read_f32(rows.clone(), columns.clone(), &mut wide).unwrap();
        matrix.read_bf16(rows.clone(), columns.clone(), &mut narrow).unwrap();
        assert!(wide == expected, "f32 differs in {rows:?}, {columns:?}");
        assert!(
            narrow.into_iter().eq(expected.into_iter().map(bf16::from_f32)),
            "BF16 differs in {rows:?}, {columns:?}"
        );
    }
}

#[test]
fn unaligned_f32_is_read_by_rectangle() {
    assert_reads(Dtype::F32, f32::to_le_bytes, |value| value);
}

#[test]
fn unaligned_f16_is_read_by_rectangle() {
    assert_reads(Dtype::F16, |value| f16::from_f32(value).to_le_bytes(), |value| value);
}

#[test]
fn unaligned_bf16_is_read_by_rectangle() {
    assert_reads(
        Dtype::BF16,
        |value| bf16::from_f32(value).to_le_bytes(),
        |value| bf16::from_f32(value).to_f32(),
    );
}

#[test]
fn a_read_must_fit_its_tensor_and_its_output() {
    let checkpoint = Checkpoint::open(fixture("llama")).unwrap();
    let head = checkpoint.matrix(&checkpoint.spec().head).unwrap();
    let read = |rows, columns| head.read_f32(rows, columns, &mut [0.0; 4]);
    let backwards = std::ops::Range { start: 4, end: 0 };
    for (rows, columns) in
        [(127..129, 0..2), (0..2, 63..65), (0..usize::MAX, 0..4), (backwards, 0..1)]
    {
        assert!(matches!(read(rows, columns), Err(Error::OutOfRange { shape: [128, 64], .. })));
    }
    assert!(matches!(read(0..2, 0..3), Err(Error::OutputLength { expected: 6, actual: 4, .. })));
}

#[test]
fn gemma_norms_multiply_by_one_plus_the_stored_weight() {
    let checkpoint = Checkpoint::open(fixture("gemma3")).unwrap();
    let norm = &checkpoint.spec().final_norm;
    let weight = norm.weight.as_ref().unwrap();
    let stored = values(checkpoint.tensor(&weight.name).unwrap());
    assert_eq!(checkpoint.vector(weight).unwrap(), stored);
    assert!(
        checkpoint
            .norm_weights(norm)
            .unwrap()
            .into_iter()
            .eq(stored.iter().map(|weight| 1.0 + weight))
    );
}

#[test]
fn a_tensor_of_higher_rank_is_refused() {
    let folder = Folder::copy_of("llama").edit_tensors(|tensors| {
        tensors.push(Tensor {
            name: "bank".into(),
            dtype: Dtype::F32,
            shape: vec![1; 3],
            bytes: vec![0; 4],
        });
    });
    assert!(matches!(folder.open().unwrap().tensor("bank"), Err(Error::TensorRank { .. })));
}

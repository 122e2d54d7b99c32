//! BF16 weights in 12 bits.

use mircuda::bf16;
use mircuda_ops::{GatedActivation, Weight};

use crate::experts;
use crate::experts_case::Layer;
use crate::linear::ROWS;
use crate::linear_case::{Case, check, shape};
use crate::quantized::embed_all;
use crate::support::{Gpu, gpus, random};

const COLUMNS: usize = 256;

fn weight(gpu: &Gpu, values: &[f32]) -> Weight {
    let rows = values.len() / COLUMNS;
    Weight::from_bf16(&gpu.stream, gpu.input(values), rows, COLUMNS).unwrap()
}

fn assert_exact(gpu: &Gpu, values: &[f32]) {
    let weight = gpu.compact(weight(gpu, values));
    for (index, (actual, expected)) in embed_all(gpu, &weight).into_iter().zip(values).enumerate() {
        let is_same =
            actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan());
        assert!(is_same, "value {index} is {actual:e}, and not {expected:e}");
    }
}

fn value(bits: usize) -> f32 {
    bf16::from_bits(bits as u16).to_f32()
}

#[test]
#[ignore = "needs a GPU"]
fn every_value_comes_back_among_its_like() {
    let values = Vec::from_iter((0..1 << 16).map(value));
    gpus().for_each(|gpu| assert_exact(&gpu, &values));
}

/// Zeros, subnormals, infinities and outliers all miss their neighbours' window. Each block gets four, at any places.
#[test]
#[ignore = "needs a GPU"]
fn every_value_comes_back_among_usual_weights() {
    let (mut values, mut rng) = (random(1, 1 << 24, 0.02), fastrand::Rng::with_seed(2));
    for bits in 0..1 << 16 {
        let (tile, block, quarter) = (bits / 16, bits / 4 % 4, bits % 4);
        let (row, column) =
            (tile * 16 + rng.usize(..16), block * 64 + quarter * 16 + rng.usize(..16));
        values[row * COLUMNS + column] = value(bits);
    }
    gpus().for_each(|gpu| assert_exact(&gpu, &values[..values.len() - 3 * COLUMNS]));
}

#[test]
#[ignore = "needs a GPU"]
fn a_weight_with_too_many_misses_in_a_block_stays_plain() {
    let gpu = gpus().next().unwrap();
    let mut values = vec![0.5; 32 * COLUMNS];
    (16..24).for_each(|row| values[row * COLUMNS + 70] = 0.0);
    assert_exact(&gpu, &values);
    assert_eq!(gpu.compact(weight(&gpu, &values)).layout().bytes(), values.len() * 49 / 32);

    values[24 * COLUMNS + 70] = 0.0;
    let plain = weight(&gpu, &values).compacted(&gpu.compiler, &gpu.pool, &gpu.stream).unwrap();
    assert!(!plain.layout().is_compact());
    assert_eq!(embed_all(&gpu, &plain), values);
}

#[test]
#[ignore = "needs a GPU"]
fn products_match_on_every_kernel() {
    let compact = |case| Case { is_compact: true, ..case };
    let activation = Some(GatedActivation::Silu);
    let gated = |rows| Case { activation, norm: true, bias: true, ..shape(rows, 1032, 2112) };
    let cases = ROWS.into_iter().flat_map(|rows| [shape(rows, 2739, 576), gated(rows)]);
    check(cases.chain([shape(520, 5640, 64), shape(3, 200, 30_016)]).map(compact));
}

#[test]
#[ignore = "needs a GPU"]
fn experts_match() {
    experts::check(
        [1, 30, 300].map(|tokens| Layer { is_compact: true, ..Layer::new(tokens, 3, 5, 128, 192) }),
    );
}

//! Chooses the scales and offsets of integer codes. Each rounds outwards, so nothing is clipped.

use std::array;

use super::ranges::{extremes, inverse, largest_magnitude, symmetric_scale};
use crate::numbers::{bf16_away_from_zero, bf16_towards_zero, f16_away_from_zero, round};
use crate::quantized::rows::{Block, map};
use crate::quantized::{AffineOffset, Encoding, Layout};

/// The largest factors of Q4_K and Q5_K, and of Q6_K.
const MAX_BIASED_FACTOR: f32 = 63.0;
const MAX_SYMMETRIC_FACTOR: f32 = 127.0;

/// Quantizes a block of one row.
pub(super) fn fill(row: &mut Block, values: &[f32], codes: &mut [u8]) {
    let Layout { encoding, bits, group_size, .. } = row.layout;
    let blocks = values.chunks(encoding.block_size().unwrap_or(group_size));
    for (index, values) in blocks.enumerate() {
        match encoding {
            Encoding::Nested { offset: AffineOffset::Bias, .. } => biased_run(row, index, values),
            Encoding::Nested { .. } => symmetric_run(row, index, values),
            Encoding::Affine { offset: AffineOffset::Bias, .. } => biased_group(row, index, values),
            _ => row.scales[index] = f16_away_from_zero(symmetric_scale(values, bits)),
        }
    }
    let is_symmetric = row.offsets.is_empty();
    let zero = if is_symmetric { f32::from(1_u8 << (bits - 1)) } else { 0.0 };
    let groups = values.chunks(group_size).zip(codes.chunks_mut(group_size));
    for (group, (values, codes)) in groups.enumerate() {
        let bias = if is_symmetric { 0.0 } else { row.offset(group) };
        let inverse = inverse(row.scale(group));
        map(values, codes, |value| round((value - bias) * inverse + zero) as u8);
    }
}

fn biased_group(row: &mut Block, group: usize, values: &[f32]) {
    let [least, most] = extremes(values);
    let bias = if least < 0.0 { bf16_away_from_zero(least) } else { bf16_towards_zero(least) };
    (row.scales[group], row.offsets[group]) = (bf16_away_from_zero((most - bias) / top(row)), bias);
}

/// Eight groups, whose biases are never positive.
fn biased_run(row: &mut Block, run: usize, values: &[f32]) {
    let ranges: [_; 8] = array::from_fn(|group| extremes(&values[group * 32..][..32]));
    let depths = ranges.map(|[least, _]| if least > 0.0 { 0.0 } else { -least });
    let (depth_unit, depths) = factorize(depths, MAX_BIASED_FACTOR);
    let span = |group: usize| ranges[group][1] + depth_unit * f32::from(depths[group]);
    let scales: [_; 8] = array::from_fn(|group| span(group) / top(row));
    let (unit, scales) = factorize(scales, MAX_BIASED_FACTOR);
    (row.scales[run], row.offsets[run]) = (unit, -depth_unit);
    let factors: [_; 8] = array::from_fn(|it| [scales[it], depths[it]].map(i8::cast_unsigned));
    row.scale_codes.as_chunks_mut::<16>().0[run].copy_from_slice(factors.as_flattened());
}

/// Sixteen groups.
fn symmetric_run(row: &mut Block, run: usize, values: &[f32]) {
    let scale = |group| symmetric_scale(&values[group * 16..][..16], row.layout.bits);
    let (unit, factors) = factorize::<16>(array::from_fn(scale), MAX_SYMMETRIC_FACTOR);
    row.scales[run] = unit;
    row.scale_codes.as_chunks_mut().0[run] = factors.map(i8::cast_unsigned);
}

/// An F16 number, and the multiple of it that reaches each of `numbers`.
fn factorize<const N: usize>(numbers: [f32; N], max_factor: f32) -> (f32, [i8; N]) {
    let unit = f16_away_from_zero(largest_magnitude(&numbers) / max_factor);
    let factor = |number: f32| (number.abs() * inverse(unit)).ceil().min(max_factor);
    (unit, numbers.map(|number| factor(number).copysign(number) as i8))
}

/// The largest code.
fn top(row: &Block) -> f32 {
    ((1 << row.layout.bits) - 1) as f32
}

//! Quantizes dense rows by rounding to the nearest code. No row depends on another.

use super::{
    Encoding, FP4_MAX, FP8_MAX, Layout, bits,
    numbers::{bf16_away_from_zero, bf16_towards_zero, round, to_e8m0_above, to_fp4, to_fp8},
    rows::{Block, map},
};
use crate::weights::Tensor;

/// How far an MXFP4 group may reach. Clipping 7 to 6 errs no more than rounding 5 does.
const MXFP4_REACH: f32 = 7.0;

pub(super) fn fill(tensor: &Tensor, block: Block) {
    let Layout { encoding, columns, bits, group_size, .. } = block.layout;
    let (mut values, mut codes) = (vec![0.0; columns], vec![0; columns]);
    // NVFP4's row scale leaves room for the groups' own.
    let row_top = if encoding == Encoding::NvFp4 { FP4_MAX * FP8_MAX } else { FP8_MAX };
    for mut row in block.split(1) {
        tensor.copy_f32(row.rows.start * columns, &mut values);
        row.row_scales.fill(largest_magnitude(&values) / row_top);
        let groups = values.chunks(group_size).zip(codes.chunks_mut(group_size));
        for (group, (values, codes)) in groups.enumerate() {
            match encoding {
                Encoding::Affine { .. } => affine(&mut row, group, values, codes),
                _ => minifloat(&mut row, group, values, codes),
            }
        }
        bits::pack(&codes, bits, row.codes);
        bits::clear_padding(row.codes, columns * bits);
    }
}

/// Spans the group's range. The scale and the bias round outwards to BF16, so nothing is clipped.
fn affine(row: &mut Block, group: usize, values: &[f32], codes: &mut [u8]) {
    let top = ((1 << row.layout.bits) - 1) as f32;
    let (least, most) = (-largest(values, |value| -value), largest(values, |value| value));
    let bias = if least < 0.0 { bf16_away_from_zero(least) } else { bf16_towards_zero(least) };
    let scale = bf16_away_from_zero((most - bias) / top);
    (row.scales[group], row.offsets[group]) = (scale, bias);
    let inverse = inverse(scale);
    map(values, codes, |value| round((value - bias) * inverse) as u8);
}

fn minifloat(row: &mut Block, group: usize, values: &[f32], codes: &mut [u8]) {
    if row.layout.encoding.has_scale_codes() {
        let reach = largest_magnitude(values);
        row.scale_codes[group] = match row.layout.encoding {
            Encoding::NvFp4 => to_fp8(reach / FP4_MAX * inverse(row.row_scales[0])),
            Encoding::MxFp4 => to_e8m0_above(reach / MXFP4_REACH),
            _ => to_e8m0_above(reach / FP8_MAX),
        };
    }
    let inverse = inverse(row.scale(group));
    if row.layout.bits == 4 {
        map(values, codes, |value| to_fp4(value * inverse));
    } else {
        map(values, codes, |value| to_fp8(value * inverse));
    }
}

/// A group whose scale is zero gets zero codes.
fn inverse(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// NaN ranks above every number here, so that it reaches the scale instead of vanishing.
fn largest_magnitude(values: &[f32]) -> f32 {
    let bits = values.iter().fold(0, |most, value| most.max(value.abs().to_bits().cast_signed()));
    f32::from_bits(bits.cast_unsigned())
}

/// The maximum in the total order of floats, on integers so that it vectorizes.
#[inline(always)]
fn largest(values: &[f32], key: impl Fn(f32) -> f32) -> f32 {
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let keys = values.iter().map(|&value| ordered(key(value).to_bits().cast_signed()));
    f32::from_bits(ordered(keys.fold(i32::MIN, i32::max)).cast_unsigned())
}

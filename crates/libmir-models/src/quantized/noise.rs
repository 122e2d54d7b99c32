//! Random codes and scales. The weights have no mean, and the variance of those they replace.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{
    AffineOffset, Encoding, Layout, bits,
    numbers::{bf16_towards_zero, to_e8m0_above, to_fp8},
    rows::Block,
};
use crate::weights::{Noise, split_mix};

/// The root mean square of all FP4 values.
const FP4_SPREAD: f32 = 2.926;
/// Random FP8 codes get the exponents 8 to 11, which rules out NaN.
const FP8_RANDOM_BITS: u32 = 0x9f9f_9f9f;
const FP8_SET_BITS: u32 = 0x4040_4040;
/// The root mean square of those codes' values.
const FP8_SPREAD: f32 = 13.5;
/// The value around which NVFP4's group scales lie.
const NVFP4_GROUP_SCALE: f32 = 128.0;

pub(super) fn fill(noise: Noise, block: Block) {
    let Layout { encoding, bits, groups, words, .. } = block.layout;
    let spread = match encoding {
        Encoding::Affine { .. } => (((1 << (2 * bits)) - 1) as f32 / 12.0).sqrt(),
        Encoding::NvFp4 | Encoding::MxFp4 => FP4_SPREAD,
        _ => FP8_SPREAD,
    };
    let scale = noise.standard_deviation() / spread;
    for mut row in block.split(1) {
        let key = split_mix(noise.key, row.rows.start as u64);
        fill_codes(&mut row, key);
        for group in 0..groups {
            fill_group(&mut row, group, scale, split_mix(key, (words + group) as u64));
        }
    }
}

fn fill_codes(row: &mut Block, key: u64) {
    let (random, set) = match row.layout.encoding {
        Encoding::MxFp8 | Encoding::Fp8 { .. } => (FP8_RANDOM_BITS, FP8_SET_BITS),
        _ => (u32::MAX, 0),
    };
    for (index, word) in (0..).zip(&mut *row.codes) {
        *word = split_mix(key, index) as u32 & random | set;
    }
    bits::clear_padding(row.codes, row.layout.columns * row.layout.bits);
}

fn fill_group(row: &mut Block, group: usize, typical: f32, draw: u64) {
    let factor = 0.75 + f32::from(draw as u16) / (2.0 * f32::from(u16::MAX));
    let (scale, coin) = (bf16_towards_zero(typical * factor), draw >> 63 == 1);
    match row.layout.encoding {
        // The codes' mean lies between two codes. The coin evens out that half step.
        Encoding::Affine { bits, offset, .. } => {
            let mean = ((1 << bits) - 1) as f32 / 2.0;
            row.scales[group] = scale;
            match offset {
                AffineOffset::Symmetric => row.scales[group] = if coin { scale } else { -scale },
                AffineOffset::ZeroPoint => row.offsets[group] = mean - 0.5 + f32::from(coin),
                AffineOffset::Bias => {
                    row.offsets[group] = half::bf16::from_f32(-mean * scale).into()
                }
            }
        }
        Encoding::NvFp4 => {
            row.scale_codes[group] = to_fp8(NVFP4_GROUP_SCALE * factor);
            row.row_scales[0] = typical / NVFP4_GROUP_SCALE;
        }
        Encoding::MxFp4 | Encoding::MxFp8 => {
            row.scale_codes[group] = to_e8m0_above(scale * FRAC_1_SQRT_2);
        }
        Encoding::Fp8 { group_size: None } => row.row_scales[0] = scale,
        _ => row.scales[group] = scale,
    }
}

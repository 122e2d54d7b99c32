//! Random codes and scales. The weights have no mean, and the variance of those they replace.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{AffineOffset, Encoding, Layout, bits, random_codes::RandomCodes, rows::Block};
use crate::numbers::{bf16_towards_zero, to_e8m0_above, to_fp8};
use crate::weights::{Noise, split_mix};

/// The value around which NVFP4's group scales lie.
const NVFP4_GROUP_SCALE: f32 = 128.0;

pub(super) fn fill(noise: Noise, block: Block) {
    let Layout { encoding, bits, columns, groups, .. } = block.layout;
    let codes = RandomCodes::of(encoding, bits);
    // A zero that is a code lies half a step from the codes' mean.
    let shift = match encoding {
        Encoding::Affine { offset: AffineOffset::Symmetric | AffineOffset::ZeroPoint, .. } => 0.5,
        _ => 0.0,
    };
    let scale = noise.deviation / codes.deviation.hypot(shift);
    for mut row in block.split(1) {
        let key = split_mix(noise.key, row.rows.start as u64);
        codes.fill(row.codes, !key);
        bits::clear_padding(row.codes, columns * bits);
        for group in 0..groups {
            fill_group(&mut row, group, scale, split_mix(key, group as u64));
        }
    }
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
                AffineOffset::Symmetric | AffineOffset::Curve => {
                    row.scales[group] = if coin { scale } else { -scale }
                }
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

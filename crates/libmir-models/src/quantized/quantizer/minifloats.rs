//! Chooses the scales of FP4 and FP8 codes.

use super::ranges::{inverse, largest_magnitude};
use crate::numbers::{FP4_MAX, FP8_MAX, to_e8m0_above, to_fp4, to_fp8};
use crate::quantized::rows::{Block, map};
use crate::quantized::{Encoding, Layout};

/// How far an MXFP4 group may reach. Clipping 7 to 6 errs no more than rounding 5 does.
const MXFP4_REACH: f32 = 7.0;

/// Quantizes a block of one row.
pub(super) fn fill(row: &mut Block, values: &[f32], codes: &mut [u8]) {
    let Layout { encoding, bits, group_size, .. } = row.layout;
    // NVFP4's row scale leaves room for the groups' own.
    let row_top = if encoding == Encoding::NvFp4 { FP4_MAX * FP8_MAX } else { FP8_MAX };
    row.row_scales.fill(largest_magnitude(values) / row_top);
    let groups = values.chunks(group_size).zip(codes.chunks_mut(group_size));
    for (group, (values, codes)) in groups.enumerate() {
        if encoding.has_scale_codes() {
            let reach = largest_magnitude(values);
            row.scale_codes[group] = match encoding {
                Encoding::NvFp4 => to_fp8(reach / FP4_MAX * inverse(row.row_scales[0])),
                Encoding::MxFp4 => to_e8m0_above(reach / MXFP4_REACH),
                _ => to_e8m0_above(reach / FP8_MAX),
            };
        }
        let inverse = inverse(row.scale(group));
        if bits == 4 {
            map(values, codes, |value| to_fp4(value * inverse));
        } else {
            map(values, codes, |value| to_fp8(value * inverse));
        }
    }
}

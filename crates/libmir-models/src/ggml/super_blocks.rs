//! Blocks of 256 elements, whose groups' scales are small integers times one F16 number.

use super::fields::{Groups, field, half, insert};

pub(super) fn q2_k(block: &[u8], out: Groups) {
    let (unit, bias_unit) = (half(&block[80..]), half(&block[82..]));
    for (group, byte) in block[..16].iter().enumerate() {
        out.scales[group] = unit * f32::from(byte & 15);
        out.biases[group] = -bias_unit * f32::from(byte >> 4);
    }
    insert::<2, 32>(&block[16..80], 0, out.codes);
}

pub(super) fn q3_k(block: &[u8], out: Groups) {
    let mut scales = [0; 16];
    insert::<4, 8>(&block[96..104], 0, &mut scales);
    insert::<2, 4>(&block[104..108], 4, &mut scales);
    centred_scales(half(&block[108..]), &scales, out.scales);
    insert::<2, 32>(&block[32..96], 0, out.codes);
    insert::<1, 32>(&block[..32], 2, out.codes);
}

pub(super) fn q4_k(block: &[u8], out: Groups) {
    scales_and_biases(block, out.scales, out.biases);
    insert::<4, 32>(&block[16..], 0, out.codes);
}

pub(super) fn q5_k(block: &[u8], out: Groups) {
    scales_and_biases(block, out.scales, out.biases);
    insert::<4, 32>(&block[48..], 0, out.codes);
    insert::<1, 32>(&block[16..48], 4, out.codes);
}

pub(super) fn q6_k(block: &[u8], out: Groups) {
    let unit = half(&block[208..]);
    for (scale, byte) in out.scales.iter_mut().zip(&block[192..208]) {
        *scale = unit * f32::from(byte.cast_signed());
    }
    insert::<4, 64>(&block[..128], 0, out.codes);
    insert::<2, 32>(&block[128..192], 4, out.codes);
}

pub(super) fn iq4_xs(block: &[u8], out: Groups) {
    let scale = |group| field::<4>(&block[4..], group) | field::<2>(&block[2..], group) << 4;
    centred_scales(half(block), &std::array::from_fn::<_, 8, _>(scale), out.scales);
    insert::<4, 16>(&block[8..], 0, out.codes);
}

/// Scales of six bits, among which 32 is zero.
fn centred_scales(unit: f32, stored: &[u8], scales: &mut [f32]) {
    for (scale, &stored) in scales.iter_mut().zip(stored) {
        *scale = unit * (f32::from(stored) - 32.0);
    }
}

/// Eight of each, in six bits. The first four lie in the low bits of a byte each. The last four have
/// their top bits above those, and the rest in the nibbles of four more bytes.
fn scales_and_biases(block: &[u8], scales: &mut [f32], biases: &mut [f32]) {
    let (unit, bias_unit) = (half(block), -half(&block[2..]));
    for group in 0..4 {
        let [scale, bias, nibbles] = [4, 8, 12].map(|start| block[start + group]);
        scales[group] = unit * f32::from(scale & 63);
        biases[group] = bias_unit * f32::from(bias & 63);
        scales[group + 4] = unit * f32::from(scale >> 6 << 4 | nibbles & 15);
        biases[group + 4] = bias_unit * f32::from(bias >> 6 << 4 | nibbles >> 4);
    }
}

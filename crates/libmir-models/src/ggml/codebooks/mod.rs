//! Blocks of 256 elements that name an entry of a codebook for every four or eight of them. The codes
//! that come out are signed bytes.
//!
//! The codebooks are part of the format. `fixtures/make_gguf_types.py` writes their entries, a byte for
//! each element, as the `gguf` package lists them.

use super::fields::{Groups, field, half};

static IQ1: &[u8; 2048 * 8] = include_bytes!("iq1_s.bin");
static IQ2_XXS: &[u8; 256 * 8] = include_bytes!("iq2_xxs.bin");
static IQ2_XS: &[u8; 512 * 8] = include_bytes!("iq2_xs.bin");
static IQ2_S: &[u8; 1024 * 8] = include_bytes!("iq2_s.bin");
static IQ3_XXS: &[u8; 256 * 4] = include_bytes!("iq3_xxs.bin");
static IQ3_S: &[u8; 512 * 4] = include_bytes!("iq3_s.bin");

pub(super) fn iq1_s(block: &[u8], out: Groups) {
    let word = |group: usize| number::<2>(&block[34..], group);
    odd_scales(half(block) / 8.0, |group| word(group) >> 12 & 7, out.scales);
    shifted_entries(out.codes, |run| {
        let high = word(run / 4) >> (run % 4 * 3) & 7;
        (high << 8 | usize::from(block[2 + run]), word(run / 4) >> 15 == 1)
    });
}

/// The F16 number is spread over the top nibbles of the four words of scales.
pub(super) fn iq1_m(block: &[u8], out: Groups) {
    let word = |index: usize| number::<2>(&block[48..], index);
    let unit = (0..4).map(|index| word(index) >> 12 << (4 * index)).sum::<usize>();
    let scale = |group: usize| word(group / 4) >> (group % 4 * 3) & 7;
    odd_scales(half(&unit.to_le_bytes()) / 8.0, scale, out.scales);
    shifted_entries(out.codes, |run| {
        let nibble = usize::from(field::<4>(&block[32..], run));
        ((nibble & 7) << 8 | usize::from(block[run]), nibble >> 3 == 1)
    });
}

pub(super) fn iq2_xxs(block: &[u8], out: Groups) {
    let word = |group: usize| number::<4>(&block[2..], 2 * group + 1);
    odd_scales(half(block) / 8.0, |group| word(group) >> 28, out.scales);
    entries::<8>(IQ2_XXS, out.codes, |run| block[2 + run / 4 * 8 + run % 4].into());
    negate(out.codes, |run| even_signs(word(run / 4) >> (run % 4 * 7)));
}

pub(super) fn iq2_xs(block: &[u8], out: Groups) {
    let word = |run: usize| number::<2>(&block[2..], run);
    odd_scales(half(block) / 8.0, |group| field::<4>(&block[66..], group).into(), out.scales);
    entries::<8>(IQ2_XS, out.codes, |run| word(run) & 511);
    negate(out.codes, |run| even_signs(word(run) >> 9));
}

pub(super) fn iq2_s(block: &[u8], out: Groups) {
    odd_scales(half(block) / 8.0, |group| field::<4>(&block[74..], group).into(), out.scales);
    let index = |run: usize| number::<2>(&[block[2 + run], field::<2>(&block[66..], run)], 0);
    entries::<8>(IQ2_S, out.codes, index);
    negate(out.codes, |run| block[34 + run]);
}

pub(super) fn iq3_xxs(block: &[u8], out: Groups) {
    let word = |group: usize| number::<4>(&block[66..], group);
    odd_scales(half(block) / 4.0, |group| word(group) >> 28, out.scales);
    entries::<4>(IQ3_XXS, out.codes, |run| block[2 + run].into());
    negate(out.codes, |run| even_signs(word(run / 4) >> (run % 4 * 7)));
}

pub(super) fn iq3_s(block: &[u8], out: Groups) {
    odd_scales(half(block), |group| field::<4>(&block[106..], group).into(), out.scales);
    let index = |run: usize| number::<2>(&[block[2 + run], field::<1>(&block[66..], run)], 0);
    entries::<4>(IQ3_S, out.codes, index);
    negate(out.codes, |run| block[74 + run]);
}

/// Number `index` of those of `BYTES` bytes.
fn number<const BYTES: usize>(bytes: &[u8], index: usize) -> usize {
    let number = &bytes[index * BYTES..][..BYTES];
    number.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte))
}

fn odd_scales(unit: f32, stored: impl Fn(usize) -> usize, scales: &mut [f32]) {
    for (group, scale) in scales.iter_mut().enumerate() {
        *scale = unit * (2 * stored(group) + 1) as f32;
    }
}

/// Fills each run of `LEN` codes with the entry that `index` names.
fn entries<const LEN: usize>(book: &[u8], codes: &mut [u8], index: impl Fn(usize) -> usize) {
    for (run, codes) in codes.as_chunks_mut::<LEN>().0.iter_mut().enumerate() {
        *codes = book.as_chunks().0[index(run)];
    }
}

/// IQ1's entries hold -1, 0 and 1, and each run moves its own by an eighth. So codes count in eighths.
/// `choice` gives a run's index, and whether it moves down.
fn shifted_entries(codes: &mut [u8], choice: impl Fn(usize) -> (usize, bool)) {
    for (run, codes) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (index, is_lowered) = choice(run);
        let shift = if is_lowered { -1 } else { 1 };
        *codes = IQ1.as_chunks().0[index].map(|level| (level << 3).wrapping_add_signed(shift));
    }
}

/// `signs` gives each run of eight codes a bit for each.
fn negate(codes: &mut [u8], signs: impl Fn(usize) -> u8) {
    for (run, codes) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let signs = signs(run);
        for (bit, code) in codes.iter_mut().enumerate() {
            *code = if signs >> bit & 1 == 1 { code.wrapping_neg() } else { *code };
        }
    }
}

/// Seven signs are stored, and the eighth makes the number of negative ones even.
fn even_signs(stored: usize) -> u8 {
    let seven = stored as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

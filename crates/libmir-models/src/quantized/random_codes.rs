//! Draws the codes that Gaussian weights get when they are quantized.

use std::sync::OnceLock;

use super::Encoding;
use crate::numbers::{FP4_MAX, FP8_MAX, from_fp4, from_fp8, to_fp4, to_fp8};
use crate::weights::{draws, quantile};

// The largest code stands for this many standard deviations, about the largest of the weights that
// share a scale: some tens in FP4, about a hundred in affine codes, and thousands in FP8.
const FP4_REACH: f32 = 2.3;
const AFFINE_REACH: f32 = 2.7;
const FP8_REACH: f32 = 4.0;

const DRAWS: usize = 1 << u16::BITS;

pub(super) struct RandomCodes {
    /// What each draw of 16 bits gives: two codes if they fit in a byte, or else one.
    units: Box<[u8; DRAWS]>,
    unit_bits: usize,
    /// The standard deviation of the codes' values.
    pub(super) deviation: f32,
}

impl RandomCodes {
    pub(super) fn of(encoding: Encoding, bits: usize) -> &'static Self {
        static FP4: OnceLock<RandomCodes> = OnceLock::new();
        static FP8: OnceLock<RandomCodes> = OnceLock::new();
        static AFFINE: [OnceLock<RandomCodes>; 8] = [const { OnceLock::new() }; 8];
        match encoding {
            Encoding::Affine { .. } => AFFINE[bits - 1].get_or_init(|| {
                let mean = ((1 << bits) - 1) as f32 / 2.0;
                let encode =
                    |z: f32| (mean * (1.0 + z / AFFINE_REACH)).clamp(0.0, 2.0 * mean).round() as u8;
                Self::new(bits, encode, |code| f32::from(code) - mean)
            }),
            Encoding::NvFp4 | Encoding::MxFp4 => {
                FP4.get_or_init(|| Self::new(bits, |z| to_fp4(z * FP4_MAX / FP4_REACH), from_fp4))
            }
            _ => FP8.get_or_init(|| Self::new(bits, |z| to_fp8(z * FP8_MAX / FP8_REACH), from_fp8)),
        }
    }

    fn new(bits: usize, encode: impl Fn(f32) -> u8, decode: impl Fn(u8) -> f32) -> Self {
        let is_paired = bits <= 4;
        let bins = if is_paired { DRAWS.isqrt() } else { DRAWS };
        let code = |bin| encode(quantile((bin as f64 + 0.5) / bins as f64) as f32);
        let codes = Vec::from_iter((0..bins).map(code));
        let squares: f64 = codes.iter().map(|&code| f64::from(decode(code)).powi(2)).sum();
        let unit = |draw: usize| {
            if is_paired { codes[draw % bins] | codes[draw / bins] << bits } else { codes[draw] }
        };
        Self {
            units: Box::new(std::array::from_fn(unit)),
            unit_bits: if is_paired { 2 * bits } else { bits },
            deviation: (squares / bins as f64).sqrt() as f32,
        }
    }

    /// Fills `words` with a stream of codes that depends on `key` alone.
    pub(super) fn fill(&self, words: &mut [u32], key: u64) {
        let units = |index| draws(key, index).map(|draw| self.units[usize::from(draw)]);
        if self.unit_bits == 8 {
            return (0..).zip(words).for_each(|(at, word)| *word = u32::from_le_bytes(units(at)));
        }
        let (mut index, mut pending, mut pending_bits) = (0, 0_u64, 0);
        for word in words {
            while pending_bits < 32 {
                for unit in units(index) {
                    pending |= u64::from(unit) << pending_bits;
                    pending_bits += self.unit_bits;
                }
                index += 1;
            }
            *word = pending as u32;
            (pending, pending_bits) = (pending >> 32, pending_bits - 32);
        }
    }
}

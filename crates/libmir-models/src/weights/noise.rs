//! Values that are made up as they are read.

use super::gaussian::Bins;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
/// The draws of 16 bits in one output of the generator.
const LANES: usize = 4;

/// Gaussian BF16 values, each a pure function of its index, so any part can be read alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Noise {
    pub(crate) key: u64,
    pub(super) mean: f32,
    pub(crate) deviation: f32,
}

impl Noise {
    /// Writes the elements from index `first` on. `convert` is given the bits of each, which are
    /// cut to BF16 so that every back end sees the same weights.
    pub(super) fn fill<T>(self, first: usize, out: &mut [T], convert: impl Fn(u16) -> T) {
        let (Self { key, mean, deviation }, bins) = (self, Bins::get());
        let value = |index: usize, draw| {
            let standard = bins.value(draw, || split_mix(!key, index as u64) as u32);
            convert(((mean + standard * deviation).to_bits() >> 16) as u16)
        };
        let lanes = |index: usize| draws(key, (index / LANES) as u64);

        let (head, rest) = out.split_at_mut(out.len().min(first.next_multiple_of(LANES) - first));
        let (body, tail) = rest.as_chunks_mut::<LANES>();
        let mut start = first + head.len();
        for chunk in body {
            for (lane, (out, draw)) in chunk.iter_mut().zip(lanes(start)).enumerate() {
                *out = value(start + lane, draw);
            }
            start += LANES;
        }
        for (index, out) in (first..).zip(head).chain((start..).zip(tail)) {
            *out = value(index, lanes(index)[index % LANES]);
        }
    }
}

/// [`split_mix`], in parts of 16 bits.
#[inline(always)]
pub(crate) fn draws(key: u64, index: u64) -> [u16; LANES] {
    let bits = split_mix(key, index);
    [bits as u16, (bits >> 16) as u16, (bits >> 32) as u16, (bits >> 48) as u16]
}

/// Output number `index` of the SplitMix64 generator that starts from `key`.
#[inline]
pub(crate) fn split_mix(key: u64, index: u64) -> u64 {
    let mut bits = key.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

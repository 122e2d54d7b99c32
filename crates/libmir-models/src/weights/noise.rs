//! Values that are made up as they are read.

/// The half-width of a uniform distribution whose variance is 1.
pub(super) const UNIT_SPREAD: f32 = 1.732_050_8;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Uniform BF16 values, each a pure function of its index, so any part can be read alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Noise {
    pub(crate) key: u64,
    pub(super) centre: f32,
    pub(super) spread: f32,
}

impl Noise {
    pub(crate) fn standard_deviation(self) -> f32 {
        self.spread / UNIT_SPREAD
    }

    /// Writes the elements from index `first` on. `convert` is given the bits of each, which are
    /// cut to BF16 so that every back end sees the same weights.
    pub(super) fn fill<T>(self, first: usize, out: &mut [T], convert: impl Fn(u16) -> T) {
        let step = self.spread / -(i32::MIN as f32);
        for (index, value) in (first as u64..).zip(out) {
            let draw = (split_mix(self.key, index) >> 32) as i32;
            *value = convert(((self.centre + draw as f32 * step).to_bits() >> 16) as u16);
        }
    }
}

/// Output number `index` of the SplitMix64 generator that starts from `key`.
#[inline]
pub(crate) fn split_mix(key: u64, index: u64) -> u64 {
    let mut bits = key.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

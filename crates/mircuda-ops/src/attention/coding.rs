use std::ptr;

use mircuda::Stream;

use super::{KvElement, KvLayout};
use crate::{Result, check, params};

/// How FP8 pages hold their keys and values. By default they are only rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Fp8Coding {
    /// What a code of 1 stands for in a key, and in a value. Powers of two add no rounding. An element
    /// beyond 448 times its scale saturates.
    ///
    /// Without scales, an element beyond 448 makes the next synchronization fail.
    pub scales: Option<[f32; 2]>,
    /// Whether keys are stored after a Walsh-Hadamard transform, through which queries pass too. It
    /// keeps their product, and spreads a key's few large elements, whose rounding costs the most.
    pub spreads_keys: bool,
}

impl Fp8Coding {
    /// No scales, and keys as they are.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`scales`](Self::scales).
    #[must_use]
    pub fn with_scales(self, key: f32, value: f32) -> Self {
        Self { scales: Some([key, value]), ..self }
    }

    /// Sets [`spreads_keys`](Self::spreads_keys), for a layout that [can](KvLayout::can_spread_keys).
    #[must_use]
    pub fn with_spread_keys(self, spreads_keys: bool) -> Self {
        Self { spreads_keys, ..self }
    }

    pub(super) fn check(&self, layout: KvLayout) -> Result<()> {
        let is_needed = layout.element == KvElement::Fp8 || *self == Self::new();
        check::require(is_needed, "the cache", layout, "FP8, to have scales or spread keys")?;
        for scale in self.scales.into_iter().flatten() {
            check::require(scale.is_normal() && scale > 0.0, "a KV scale", scale, "above 0")?;
        }
        self.check_spread(layout, 0)
    }

    pub(super) fn apply(
        &self,
        stream: &Stream,
        layout: KvLayout,
        heads: params::Heads,
    ) -> Result<params::Heads> {
        self.check_spread(layout, heads.rotation.pairs as usize)?;
        let can_turn = !self.spreads_keys || heads.rotation.is_interleaved == 0;
        check::require(can_turn, "the RoPE of spread keys", "interleaved", "in halves")?;
        let [key_factor, value_factor] = self.scales.unwrap_or([1.0; 2]).map(f32::recip);
        let overflow = self.scales.map_or(stream.context().fault_flag(), |_| ptr::null_mut());
        let spreads = self.spreads_keys.into();
        Ok(params::Heads { spreads, key_factor, value_factor, overflow, ..heads })
    }

    fn check_spread(&self, layout: KvLayout, turning_pairs: usize) -> Result<()> {
        check::require(
            !self.spreads_keys || layout.can_spread_keys(turning_pairs),
            "a spread key",
            format_args!("{} elements with {turning_pairs} turning pairs", layout.key_size),
            "64, 128, 256 or 512, no fewer than its value, with a multiple of 8 pairs",
        )
    }
}

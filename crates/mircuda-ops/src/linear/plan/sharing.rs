//! What the plans of the vector and streaming kernels have in common.

use super::Device;
use crate::weight::{Family, Packing};

/// A slice has up to 3 KiB of values or codes.
pub(super) fn slice_columns(packing: Packing) -> u32 {
    match packing.bits {
        ..=4 => 256,
        16 => 64,
        _ if Family::of(packing).is_five_or_six_bit() => 256,
        _ => 128,
    }
}

/// How a product of few rows shares the multiprocessors with the kernels around it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sharing {
    /// One block cannot keep up with memory for long. For a small weight it is still better to
    /// leave half of each multiprocessor to the next kernel, where that can start early, unless
    /// many would idle through the last round of tiles.
    pub leaves_half: bool,
    fills_gpu: bool,
}

impl Sharing {
    pub const SMALL_WEIGHT_BYTES: u64 = 16 << 20;

    pub fn new(device: Device, tiles: u64, tile_bytes: u64) -> Self {
        let places = u64::from(device.multiprocessors);
        let is_small = tiles.saturating_mul(tile_bytes) < Self::SMALL_WEIGHT_BYTES;
        let is_even = tiles <= places || 4 * tiles >= 3 * tiles.next_multiple_of(places);
        Self { leaves_half: device.overlaps && is_small && is_even, fills_gpu: tiles >= places }
    }

    /// The shared memory that spreads its blocks evenly, `resident` on each multiprocessor. Two small products that
    /// took so much would not fit side by side. In a layer those with a norm alternate with those without, so only
    /// the former take it.
    pub fn least_bytes(self, device: Device, resident: u32, has_norm: bool) -> u32 {
        let is_spread = self.fills_gpu && (has_norm || !self.leaves_half);
        if is_spread { device.least_bytes(resident) } else { 0 }
    }
}

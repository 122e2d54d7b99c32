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
    /// Whether a weight of so many `bytes` is read so soon that its neighbours in the stream may run beside it.
    pub fn is_small(bytes: u64) -> bool {
        bytes < 16 << 20
    }

    pub fn new(device: Device, tiles: u64, tile_bytes: u64) -> Self {
        let places = u64::from(device.multiprocessors);
        let is_small = Self::is_small(tiles.saturating_mul(tile_bytes));
        let is_even = tiles <= places || 4 * tiles >= 3 * tiles.next_multiple_of(places);
        let fills_gpu = 4 * tiles >= 3 * places;
        Self { leaves_half: device.overlaps && is_small && is_even, fills_gpu }
    }

    /// The shared memory that spreads its blocks evenly, `resident` on each multiprocessor. A product of
    /// few tiles, such as a router's, does better to fit beside the others.
    pub fn least_bytes(self, device: Device, resident: u32) -> u32 {
        if self.fills_gpu { device.least_bytes(resident) } else { 0 }
    }
}

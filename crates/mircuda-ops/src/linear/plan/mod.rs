//! Chooses the kernel of a product and its launch, as a pure function of device and shape.

mod streaming;
#[cfg(test)]
mod tests;
mod tiles;

use mircuda::{Context, KernelPath};
pub(crate) use streaming::{Streaming, StreamingShape};
pub(crate) use tiles::{Tiles, Warpgroup};

use crate::weight::Packing;

const KIB: u32 = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    pub multiprocessors: u32,
    pub shared_bytes: u32,
    pub has_warpgroups: bool,
}

impl Device {
    pub fn of(context: &Context) -> Self {
        Self {
            multiprocessors: context.device().multiprocessors as u32,
            shared_bytes: context.device().shared_memory_per_block as u32,
            has_warpgroups: context.kernel_path() == KernelPath::Tuned,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub rows: u32,
    pub features: u32,
    pub columns: u32,
    pub packing: Packing,
    /// Every row of the input and of the weight starts at a multiple of 16 bytes.
    pub is_aligned: bool,
    /// A bulk copy can write the output: it is aligned BF16, with no softcap.
    pub can_stage: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    Streaming(Streaming),
    Tiles(Tiles),
}

impl Plan {
    pub fn choose(device: Device, problem: Problem) -> Self {
        let Problem { rows, features, columns, packing, is_aligned, .. } = problem;
        if is_aligned && rows <= Streaming::MAX_ROWS {
            let shape = StreamingShape {
                rows,
                ..StreamingShape::new(features.div_ceil(16), columns, packing)
            };
            let streaming = Streaming::new(device, shape);
            if !device.has_warpgroups || streaming.shared_bytes <= Streaming::MAX_HOPPER_BYTES {
                return Self::Streaming(streaming);
            }
        }
        Self::Tiles(Tiles::new(device, problem))
    }
}

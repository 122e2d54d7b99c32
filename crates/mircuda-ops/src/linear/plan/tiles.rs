//! The plans of the kernels for many rows.

use super::{Device, KIB, Problem, Warpgroup};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tiles {
    Warpgroup(Warpgroup),
    /// See `kernels/include/tiled_product.cuh`.
    Portable {
        blocks: u32,
    },
}

impl Tiles {
    pub const PORTABLE_TOKENS: u32 = 128;
    pub const PORTABLE_THREADS: u32 = 256;
    pub const PORTABLE_SHARED_BYTES: u32 = 96 * KIB;

    pub fn new(device: Device, problem: Problem) -> Self {
        if problem.is_aligned && device.has_warpgroups {
            return Self::Warpgroup(Warpgroup::choose(device, problem));
        }
        Self::Portable { blocks: Self::portable_blocks(problem) }
    }

    pub fn portable_blocks(problem: Problem) -> u32 {
        problem.feature_tiles() * problem.rows.div_ceil(Self::PORTABLE_TOKENS)
    }

    /// For up to `groups` groups of up to `tokens` rows. Only the warpgroup kernel has a choice of
    /// those, and its widest tile needs a regular output.
    pub fn grouped(device: Device, problem: Problem, tokens: u32, groups: u32) -> Self {
        if problem.is_aligned && device.has_warpgroups {
            let plan = Warpgroup::whole(device, problem, tokens, groups);
            // Most experts have one group, and those of any other run at the same time.
            return Self::Warpgroup(Warpgroup { is_read_once: true, ..plan });
        }
        Self::Portable { blocks: problem.feature_tiles().saturating_mul(groups) }
    }
}

//! Chooses the kernel of a product and its launch, as a pure function of device and shape.

mod cost;
mod division;
mod sharing;
mod streaming;
#[cfg(test)]
mod tests;
mod tiled;
mod tiles;
mod vector;
mod warpgroup;

pub(crate) use division::Division;
use mircuda::{Context, KernelPath};
pub(crate) use sharing::Sharing;
pub(crate) use streaming::{Streaming, StreamingShape};
pub(crate) use tiled::Tiled;
pub(crate) use tiles::Tiles;
pub(crate) use vector::{Vector, VectorShape};
pub(crate) use warpgroup::Warpgroup;

use crate::weight::Packing;
use crate::{WeightLayout, params};

const KIB: u32 = 1024;
/// The features of a tile of either kernel for many rows.
pub(crate) const TILE_FEATURES: u32 = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    pub multiprocessors: u32,
    pub shared_bytes: u32,
    pub has_warpgroups: bool,
    /// Whether a kernel may start beside the one before it.
    pub overlaps: bool,
}

impl Device {
    pub fn of(context: &Context) -> Self {
        Self {
            multiprocessors: context.device().multiprocessors as u32,
            shared_bytes: context.device().shared_memory_per_block as u32,
            has_warpgroups: context.kernel_path() == KernelPath::Tuned,
            overlaps: context.has_dependent_launch(),
        }
    }

    /// The shared memory with which at most `resident` blocks fit on a multiprocessor. With room for more, the blocks
    /// of an early launch crowd onto the first ones that are free, and leave others idle.
    fn least_bytes(self, resident: u32) -> u32 {
        self.shared_bytes / (resident + 1)
    }
}

/// What a product's input is made of. The others are FP8: see `kernels/linear/warpgroup_fp8_sm90.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Input {
    Bf16,
    /// A token has one scale, and so has a row of the weight.
    WholeRows,
    /// A token has a scale for each step.
    ScaledSteps,
}

impl Input {
    /// Those of one element.
    pub fn bytes(self) -> u32 {
        if self == Self::Bf16 { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub rows: u32,
    pub features: u32,
    pub columns: u32,
    pub packing: Packing,
    /// Only the warpgroup kernel takes FP8.
    pub input: Input,
    /// Every row of the input and of the weight starts at a multiple of 16 bytes.
    pub is_aligned: bool,
    /// The output is aligned BF16, and its epilogue is regular.
    pub is_regular: bool,
    /// The floats of scratch for the parts of split tiles.
    pub partials_len: usize,
    /// A norm comes first, which the vector and streaming kernels can apply.
    pub has_norm: bool,
    /// A norm follows, which a split product's second launch can apply.
    pub is_normed: bool,
    /// A row's sums must not depend on the number of rows.
    pub is_deterministic: bool,
}

impl Problem {
    /// An irregular output, with no scratch.
    pub fn new(rows: u32, layout: WeightLayout, is_aligned: bool) -> Self {
        Self {
            rows,
            features: layout.rows(),
            columns: layout.columns(),
            packing: layout.packing(),
            input: Input::Bf16,
            is_aligned,
            is_regular: false,
            partials_len: 0,
            has_norm: false,
            is_normed: false,
            is_deterministic: false,
        }
    }

    fn feature_tiles(&self) -> u32 {
        self.features.div_ceil(TILE_FEATURES)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    Vector(Vector),
    Streaming(Streaming),
    Tiles(Tiles),
}

impl Plan {
    /// Up to here, a portable product that cannot be split does better by reading the weights once for each 8 rows.
    const MAX_PORTABLE_STREAMED_ROWS: u32 = 64;

    /// The input of 5 to 8 rows leaves room for one streaming block a multiprocessor, which cannot
    /// unpack at full speed. Up to this many weights, that costs less than a second launch.
    const MAX_SLOWLY_UNPACKED: u64 = 12 << 20;

    /// With so few tiles of 16 features, the warpgroup kernel has work for only a few blocks.
    const MAX_NARROW_TILES: u32 = 16;

    pub fn choose(device: Device, problem: Problem) -> Self {
        if problem.is_deterministic || problem.input != Input::Bf16 {
            return Self::Tiles(Tiles::new(device, problem));
        }
        (Self::vector(device, problem).map(Self::Vector))
            .or_else(|| Self::streaming(device, problem).map(Self::Streaming))
            .unwrap_or_else(|| Self::Tiles(Tiles::new(device, problem)))
    }

    /// Whether its kernel can apply a norm to its input.
    pub fn takes_norm(self) -> bool {
        !matches!(self, Self::Tiles(_))
    }

    fn vector(device: Device, problem: Problem) -> Option<Vector> {
        let Problem { rows, features, columns, packing, is_aligned, has_norm, .. } = problem;
        if rows > params::VECTOR_ROWS || !is_aligned || columns > Streaming::MAX_COLUMNS {
            return None;
        }
        let shape = VectorShape::new(features.div_ceil(16), columns, packing);
        // The streaming kernel needs less room for sums, so it may keep two blocks where this one cannot.
        let others = Self::streaming(device, problem).map_or(0, |plan| plan.blocks);
        Vector::new(device, VectorShape { rows, has_norm, ..shape }).filter(|plan| {
            let is_halved = 2 * (plan.shared_bytes + rows * KIB) <= device.shared_bytes;
            is_halved || (others..=device.multiprocessors).contains(&plan.blocks)
        })
    }

    pub fn streaming(device: Device, problem: Problem) -> Option<Streaming> {
        let Problem { rows, features, columns, packing, is_aligned, has_norm, .. } = problem;
        let (tiles, teams) = (features.div_ceil(16), rows.div_ceil(Streaming::TEAM_ROWS));
        let team_rows = rows.min(Streaming::TEAM_ROWS);
        let shape = StreamingShape { rows: team_rows, tiles, columns, packing, teams, has_norm };
        let plan = Streaming::new(device, shape);
        // A product as small as a router's is all latency, so one launch beats two.
        let is_narrow = tiles <= Self::MAX_NARROW_TILES;
        let is_tiny = tiles.saturating_mul(teams) <= device.multiprocessors << u32::from(is_narrow);
        let is_slow = rows > 4
            && !packing.is_bf16()
            && u64::from(features) * u64::from(columns) > Self::MAX_SLOWLY_UNPACKED;
        let is_faster = if device.has_warpgroups {
            (is_tiny || (teams == 1 && !is_slow))
                && (is_narrow || plan.shared_bytes <= Streaming::max_hopper_bytes(rows, packing))
        } else {
            let can_split = problem.partials_len > 0;
            let most =
                if can_split { Streaming::TEAM_ROWS } else { Self::MAX_PORTABLE_STREAMED_ROWS };
            is_tiny || rows <= most
        };
        (is_aligned && is_faster && columns <= Streaming::MAX_COLUMNS).then_some(plan)
    }
}

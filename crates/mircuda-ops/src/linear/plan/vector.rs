//! See `kernels/linear/vector.cuh`.

use std::num::NonZero;

use super::sharing::{Sharing, slice_columns};
use super::{Device, KIB};
use crate::params::{VECTOR_ROW_PADDING, VECTOR_STAGES};
use crate::weight::Packing;

/// `teams` independent products, each of `rows` rows and `tiles` tiles of 16 features.
#[derive(Clone, Copy, Debug)]
pub(crate) struct VectorShape {
    pub rows: u32,
    pub tiles: u32,
    /// Those of a tile.
    pub slices: u32,
    pub packing: Packing,
    pub teams: u32,
    pub warps: u32,
    pub has_norm: bool,
    /// Whether it must fit beside the product before it, which takes over half of the shared memory.
    pub starts_beside: bool,
}

impl VectorShape {
    /// One product of one row.
    pub fn new(tiles: u32, columns: u32, packing: Packing) -> Self {
        let slices = columns.div_ceil(slice_columns(packing));
        Self {
            rows: 1,
            tiles,
            slices,
            packing,
            teams: 1,
            warps: 8,
            has_norm: false,
            starts_beside: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vector {
    pub blocks: u32,
    pub threads: u32,
    /// Those of one product.
    pub rows: u32,
    /// The blocks that share one product. The first `full_blocks` have `block_tiles`, and the others one fewer.
    pub team: u32,
    pub full_blocks: u32,
    pub block_tiles: u32,
    pub slices: u32,
    /// Whether a block keeps the whole input. If not, each slice brings its columns along.
    pub has_panel: bool,
    pub shared_bytes: u32,
}

impl Vector {
    /// With what the driver keeps for a block.
    pub(super) const STATIC_BYTES: u32 = 6 * KIB;
    const STORING_WARPS: u32 = 2;
    /// What a warp's sums of one tile and row take.
    const SUMS_BYTES: u32 = 64;

    /// There is none if a normed input does not fit in shared memory.
    pub fn new(device: Device, shape: VectorShape) -> Option<Self> {
        let VectorShape { rows, tiles, slices, packing, teams, warps, has_norm, starts_beside } =
            shape;
        let columns = slice_columns(packing);
        let slice_bytes = packing.bytes(columns);
        let tile_bytes = u64::from(slices) * u64::from(slice_bytes);
        let sharing = Sharing::new(device, u64::from(tiles) * u64::from(teams), tile_bytes);
        let (stages, padding) = (warps * VECTOR_STAGES, u32::from(rows > 1) * VECTOR_ROW_PADDING);
        // Several rows would crowd the way from the L2 cache if each tile fetched them again.
        let has_panel = has_norm || (rows > 1 && slices <= stages);
        let input_bytes = match has_panel {
            true => rows * (slices * columns * 2 + padding),
            false => rows * (columns * 2 + padding) * stages,
        };
        let (fixed_bytes, sums_bytes) =
            (stages * slice_bytes + input_bytes, rows * warps * Self::SUMS_BYTES);
        // With room for a second block, of its own or of the next kernel, or else without.
        let plan = |share: u32| {
            let room =
                (device.shared_bytes / share - Self::STATIC_BYTES).checked_sub(fixed_bytes)?;
            let most_tiles = NonZero::new(room / sums_bytes)?;
            let resident = if sharing.leaves_half { 1 } else { share * 8 / warps };
            let team = (device.multiprocessors * resident / teams).clamp(1, tiles);
            let team = team.max(tiles.div_ceil(most_tiles.get()));
            let block_tiles = tiles.div_ceil(team);
            let shared_bytes = fixed_bytes + block_tiles * sums_bytes;
            let least_bytes = if starts_beside { 0 } else { sharing.least_bytes(device, resident) };
            Some(Self {
                blocks: team.checked_mul(teams)?,
                threads: (warps + Self::STORING_WARPS) * 32,
                rows,
                team,
                full_blocks: tiles - (block_tiles - 1) * team,
                block_tiles,
                slices,
                has_panel,
                shared_bytes: shared_bytes.max(least_bytes.saturating_sub(rows * KIB)),
            })
        };
        let is_one_wave =
            |plan: &Self| teams > 1 || plan.blocks <= device.multiprocessors * 16 / warps;
        plan(2).filter(is_one_wave).or_else(|| plan(1))
    }
}

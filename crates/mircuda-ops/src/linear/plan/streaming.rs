//! See `kernels/linear/streaming.cuh`.

use super::sharing::{Sharing, slice_columns};
use super::{Device, KIB};
use crate::weight::Packing;

/// `teams` independent products, each of `rows` rows and `tiles` tiles of 16 features.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamingShape {
    pub rows: u32,
    pub tiles: u32,
    pub columns: u32,
    pub packing: Packing,
    pub teams: u32,
    pub has_norm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Streaming {
    pub blocks: u32,
    /// The blocks that share one product.
    pub team: u32,
    pub panel_slices: u32,
    /// Whether each slice brings its columns of the input along.
    pub carries_input: bool,
    pub stages: u32,
    pub shared_bytes: u32,
}

impl Streaming {
    pub const TEAM_ROWS: u32 = 8;
    /// The kernel counts the bytes of a tile in 32 bits.
    pub(super) const MAX_COLUMNS: u32 = 1 << 24;
    pub(super) const STATIC_BYTES: u32 = 9 * KIB;
    /// The part of those that holds the warps' sums.
    const SUMS_BYTES: u32 = 8 * KIB;
    /// Those that multiply. Two more store.
    const WARPS: u32 = 8;
    pub const THREADS: u32 = (Self::WARPS + 2) * 32;
    const MAX_STAGES: u32 = 4;
    /// The ring of a product with few tiles, such as a router's, holds all of its weights, up to so many slices.
    const MAX_HELD_SLICES: u32 = 7;
    /// With more rows, the input crowds the way from the L2 cache, and the warpgroup kernel is faster.
    const MAX_CARRIED_ROWS: u32 = 4;
    /// With more for each warp, two blocks would not share a multiprocessor.
    const MAX_RING_BYTES: u32 = 10 * KIB;
    const ROW_PADDING_BYTES: u32 = 16;

    /// Every block stages the whole input. Past this size the warpgroup kernel is faster.
    pub(super) fn max_hopper_bytes(rows: u32, packing: Packing) -> u32 {
        match rows {
            ..=4 => 200 * KIB,
            _ if packing.is_bf16() => 120 * KIB,
            _ => 140 * KIB,
        }
    }

    pub fn new(device: Device, shape: StreamingShape) -> Self {
        let StreamingShape { tiles, columns, packing, teams, .. } = shape;
        let row_slices = columns.div_ceil(slice_columns(packing));
        let tile_bytes = u64::from(row_slices) * u64::from(packing.bytes(slice_columns(packing)));
        let sharing = Sharing::new(device, u64::from(tiles) * u64::from(teams), tile_bytes);
        let block = Self::block(device, shape);
        let wanted = if sharing.leaves_half { 1 } else { 2 };
        let resident =
            (device.shared_bytes / (block.shared_bytes + Self::STATIC_BYTES)).min(wanted);
        let team = (device.multiprocessors * resident / teams).clamp(1, tiles);
        let least_bytes = sharing.least_bytes(device, resident);
        let shared_bytes = block.shared_bytes.max(least_bytes.saturating_sub(Self::SUMS_BYTES));
        Self { blocks: team * teams, team, shared_bytes, ..block }
    }

    /// One block, with its rings and its input.
    fn block(device: Device, shape: StreamingShape) -> Self {
        let StreamingShape { rows, tiles, columns, packing, teams, has_norm } = shape;
        let (warps, slice_columns) = (Self::WARPS, slice_columns(packing));
        let slice_bytes = packing.bytes(slice_columns);
        let (stage_bytes, row_slices) = (warps * slice_bytes, columns.div_ceil(slice_columns));
        let panel_bytes = |slices| rows * (slices * slice_columns * 2 + Self::ROW_PADDING_BYTES);
        let most = match tiles.saturating_mul(teams) <= device.multiprocessors / 2 {
            true => row_slices.div_ceil(warps).clamp(2, Self::MAX_HELD_SLICES),
            false => (Self::MAX_RING_BYTES / slice_bytes).min(Self::MAX_STAGES),
        };

        // The ring leaves room for a slice of the input for each warp.
        let room = device.shared_bytes - Self::STATIC_BYTES;
        let stages = ((room - panel_bytes(warps)) / stage_bytes).min(most);
        let fitting = (room - stages * stage_bytes - panel_bytes(0)) / (rows * slice_columns * 2);
        let panel_slices = if row_slices <= fitting { row_slices } else { fitting / warps * warps };
        let shared_bytes = stages * stage_bytes + panel_bytes(panel_slices);
        let plain =
            Self { blocks: 1, team: 1, panel_slices, carries_input: false, stages, shared_bytes };

        // Slices carry the input where that lets two blocks share a multiprocessor.
        let half = device.shared_bytes / 2 - Self::STATIC_BYTES;
        let stage_bytes = stage_bytes + warps * panel_bytes(1);
        let stages = (half / stage_bytes).min(most);
        let most_rows =
            if device.has_warpgroups { Self::MAX_CARRIED_ROWS } else { Self::TEAM_ROWS };
        let can_carry = !has_norm && teams == 1 && (2..=most_rows).contains(&rows) && stages >= 2;
        if !can_carry || shared_bytes <= half {
            return plain;
        }
        Self {
            panel_slices: row_slices,
            carries_input: true,
            stages,
            shared_bytes: stages * stage_bytes,
            ..plain
        }
    }
}

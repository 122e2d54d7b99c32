//! The launches of `kernels/include/tiled_product.cuh`.

use super::{Device, Division, KIB, Problem, TILE_FEATURES};
use crate::weight::BLOCK_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tiled {
    pub division: Division,
    pub stages: u32,
    pub shared_bytes: u32,
    pub is_regular: bool,
}

impl Tiled {
    pub const TOKEN_TILES: [u32; 3] = [32, 64, 128];
    pub const THREADS: u32 = 128;
    const COLUMNS: u32 = 64;
    const MAX_STAGES: u32 = 8;

    /// The narrowest tile that holds so many tokens, or else the widest.
    pub fn tokens_for(rows: u32) -> u32 {
        Self::TOKEN_TILES.into_iter().find(|&tokens| tokens >= rows).unwrap_or(128)
    }

    /// Splits tiles where whole ones would leave a fifth of the GPU idle.
    pub fn choose(device: Device, problem: Problem) -> Self {
        let tokens = Self::tokens_for(problem.rows);
        let (plan, places) =
            Self::with_places(device, problem, tokens, problem.rows.div_ceil(tokens));
        let tiles = u64::from(plan.division.tiles);
        let is_idle = 5 * tiles < 4 * tiles.next_multiple_of(places.into());
        let split = plan.division.across(device, problem, places).filter(|_| is_idle);
        Self { division: split.unwrap_or(plan.division.within(device, problem)), ..plan }
    }

    /// Blocks take whole tiles in turn.
    pub(super) fn whole(device: Device, problem: Problem, tokens: u32, token_tiles: u32) -> Self {
        Self::with_places(device, problem, tokens, token_tiles).0
    }

    /// That, and the blocks that run at once.
    fn with_places(device: Device, problem: Problem, tokens: u32, token_tiles: u32) -> (Self, u32) {
        let block_bytes = problem.packing.bytes(Self::COLUMNS);
        let weight_bytes = (block_bytes * TILE_FEATURES / BLOCK_ROWS).next_multiple_of(128);
        let stage_bytes = tokens * Self::COLUMNS * 2 + weight_bytes;
        // One block waits at its barrier while another multiplies. A third would only add parts.
        let resident = (device.shared_bytes / (2 * stage_bytes + KIB)).clamp(1, 2);
        let stages = ((device.shared_bytes / resident - KIB) / stage_bytes).min(Self::MAX_STAGES);
        let (tiles, places) = (
            problem.feature_tiles().saturating_mul(token_tiles),
            device.multiprocessors * resident,
        );
        let division =
            Division::whole(tokens, tiles, problem.columns.div_ceil(Self::COLUMNS), places);
        (
            Self {
                division,
                stages,
                shared_bytes: stages * stage_bytes,
                is_regular: problem.is_regular,
            },
            places,
        )
    }
}

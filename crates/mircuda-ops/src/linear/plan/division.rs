//! How blocks divide the tiles of a product: see `kernels/include/tile_split.cuh`.

use super::{Device, Problem, TILE_FEATURES};
use crate::params;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Division {
    /// The tokens of a tile.
    pub tokens: u32,
    pub tiles: u32,
    pub tile_steps: u32,
    pub blocks: u32,
    pub cut: Cut,
}

/// Where sums start again from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// Blocks take whole tiles in turn.
    None,
    /// The same, in runs of so many steps.
    Within(u32),
    /// Each block takes a run of so many of the steps of all tiles. A second launch adds the parts, in the
    /// place of a norm's, unless pairs of blocks join their halves. Clusters of 4 do not fill the GPU evenly.
    Across(u32),
}

impl Division {
    /// The token tiles of a band of `banded_tile`.
    pub const BAND_TILES: u32 = 8;
    /// One thread adds the parts of an output.
    pub(super) const MAX_PARTS: u32 = 16;
    /// The steps of every kernel divide this many columns.
    const CUT_COLUMNS: u32 = 128;

    /// Whole tiles, for at most `places` blocks.
    pub(super) fn whole(tokens: u32, tiles: u32, tile_steps: u32, places: u32) -> Self {
        Self { tokens, tiles, tile_steps, blocks: tiles.min(places), cut: Cut::None }
    }

    /// What one block does with a tile, where the problem's sums are cut at fixed columns.
    pub(super) fn within(self, device: Device, problem: Problem) -> Self {
        match Self::fixed_parts(device, problem) {
            1 => self,
            parts => {
                let room = problem.partials_len / (self.tokens * TILE_FEATURES) as usize;
                let blocks = room.min(self.blocks as usize) as u32;
                Self { blocks, cut: Cut::Within(self.tile_steps / parts), ..self }
            }
        }
    }

    /// Deals the steps of all tiles evenly to `places` blocks, or else a fixed part to each block.
    pub(super) fn across(self, device: Device, problem: Problem, places: u32) -> Option<Self> {
        let token_tiles = problem.rows.div_ceil(self.tokens);
        let tiles = problem.feature_tiles().checked_mul(token_tiles)?;
        let steps = tiles.checked_mul(self.tile_steps)?;
        let run = match self.within(device, problem).cut {
            Cut::Within(run) => run,
            _ if problem.is_deterministic => return None,
            _ => steps.div_ceil(places).max(self.tile_steps.div_ceil(Self::MAX_PARTS)).max(2),
        };
        let split = Self { tiles, blocks: steps.div_ceil(run), cut: Cut::Across(run), ..self };
        (split.partials_len() <= problem.partials_len).then_some(split)
    }

    /// In deterministic mode, the equal parts of a sum with which one row fills the GPU. They depend on
    /// the weight alone, so a row has the same sums in any batch.
    fn fixed_parts(device: Device, problem: Problem) -> u32 {
        let can_cut = problem.partials_len > 0 && problem.columns.is_multiple_of(Self::CUT_COLUMNS);
        if !problem.is_deterministic || !can_cut {
            return 1;
        }
        let units = problem.columns / Self::CUT_COLUMNS;
        let most = (device.multiprocessors / problem.feature_tiles()).min(Self::MAX_PARTS);
        (1..=most).rfind(|&parts| units.is_multiple_of(parts) && units / parts >= 2).unwrap_or(1)
    }

    pub fn is_across_blocks(&self) -> bool {
        matches!(self.cut, Cut::Across(_))
    }

    /// Whether no block has parts of two tiles.
    pub(super) fn is_aligned(&self) -> bool {
        !matches!(self.cut, Cut::Across(run) if !self.tile_steps.is_multiple_of(run))
    }

    /// The floats that the parts of tiles take.
    pub fn partials_len(&self) -> usize {
        let parts = match self.cut {
            Cut::None => 0,
            Cut::Within(_) => self.blocks as usize,
            Cut::Across(_) => self.blocks as usize + self.tiles as usize,
        };
        parts * (self.tokens * TILE_FEATURES) as usize
    }

    pub fn params(&self, partials: *mut f32) -> params::TileSplit {
        let run_steps = match self.cut {
            Cut::None => self.tile_steps,
            Cut::Within(run) | Cut::Across(run) => run,
        };
        let is_across_blocks = self.is_across_blocks().into();
        params::TileSplit { partials, tile_steps: self.tile_steps, run_steps, is_across_blocks }
    }
}

//! The launches of `kernels/linear/warpgroup.cuh`.

use super::{Device, KIB, Problem};
use crate::weight::BLOCK_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Warpgroup {
    /// The tokens of a tile.
    pub tokens: u32,
    /// The columns of a step.
    pub columns: u32,
    /// The bytes of a step's weights.
    pub weight_bytes: u32,
    pub tiles: u32,
    pub tile_steps: u32,
    /// Each block's run of steps, unless blocks take whole tiles.
    pub block_steps: Option<u32>,
    pub blocks: u32,
    /// The blocks that share their input.
    pub cluster: u32,
    pub stages: u32,
    pub stages_in_flight: u32,
    pub shared_bytes: u32,
    pub is_regular: bool,
    pub is_read_once: bool,
}

impl Warpgroup {
    pub const TOKEN_TILES: [u32; 5] = [16, 32, 64, 128, 256];
    pub const FEATURES: u32 = 128;
    pub(super) const STATIC_BYTES: u32 = KIB;
    const MAX_STAGES: u32 = 16;
    const STAGING_BYTES: u32 = 32 * KIB;
    /// What small tiles take of a multiprocessor. If it were half or less, two blocks could land on
    /// one multiprocessor and leave another idle.
    const SMALL_TILE_BYTES: u32 = 200 * KIB;
    /// A multiprocessor's share of the memory's bandwidth times its latency. A product starts with no
    /// more, since the loads of the kernel before it queue behind these; prefetching its weights into L2
    /// is slower for the same reason. Once the ring is full it doubles, to keep memory busy when only
    /// some blocks have tiles left.
    const BYTES_IN_FLIGHT: u32 = 32 * KIB;
    /// One thread adds the parts of an output.
    const MAX_PARTS: u32 = 16;
    /// The token tiles of a band of `banded_tile`. `finish_sm90.cu` expects at most one band.
    const BAND_TILES: u32 = 8;

    /// The fastest of the plans that are possible.
    pub(super) fn choose(device: Device, problem: Problem) -> Self {
        let whole = |tokens| Self::whole(device, problem, tokens, problem.rows.div_ceil(tokens));
        let widest = if problem.is_regular { 256 } else { 128 };
        let widest = problem.rows.next_power_of_two().clamp(16, widest);
        let widths = Self::TOKEN_TILES.into_iter().rev().filter(|&tokens| tokens <= widest);
        // Each small tile unpacks its weights again, which pays only if it fills the GPU.
        let narrowest =
            if problem.feature_tiles() < device.multiprocessors { 16 } else { widest.min(64) };
        let splits = widths.clone().filter(|&tokens| tokens >= narrowest).flat_map(|tokens| {
            (1..=resident_blocks(problem, tokens))
                .filter_map(move |resident| Self::split(device, problem, tokens, resident))
        });
        let plans = widths.map(whole).chain(splits);
        plans.min_by_key(|plan| plan.cycles(device, problem)).unwrap_or_else(|| whole(widest))
    }

    /// Blocks take whole tiles in turn.
    pub(super) fn whole(device: Device, problem: Problem, tokens: u32, token_tiles: u32) -> Self {
        // An odd tile leaves its neighbour with nothing to multiply, and in BF16 with a slow copy.
        let feature_tiles = problem.feature_tiles();
        let can_pair =
            feature_tiles.is_multiple_of(2) || (feature_tiles > 32 && !problem.packing.is_bf16());
        let cluster = if tokens == 256 && can_pair { 2 } else { 1 };
        let tiles = feature_tiles.next_multiple_of(cluster).saturating_mul(token_tiles);
        let places = device.multiprocessors / cluster * cluster * resident_blocks(problem, tokens);
        let plan = Self::tiling(problem, tokens, token_tiles);
        // A band's tiles read each weight together. Its input then stays in the L2 cache, which saves
        // the power that limits a long product.
        let is_read_once = plan.is_read_once || (tokens == 256 && token_tiles <= Self::BAND_TILES);
        Self { cluster, tiles, blocks: tiles.min(places), is_read_once, ..plan }.with_ring(device)
    }

    /// The steps of all tiles are dealt evenly to `resident` blocks on each multiprocessor.
    ///
    /// A second launch adds the parts, in the place of a norm's. Clusters of 4 or 8 could add them, but
    /// do not fill the GPU evenly.
    fn split(device: Device, problem: Problem, tokens: u32, resident: u32) -> Option<Self> {
        let token_tiles = problem.rows.div_ceil(tokens);
        let plan = Self::tiling(problem, tokens, token_tiles);
        let steps = plan.tiles.checked_mul(plan.tile_steps)?;
        let even_share = steps.div_ceil(device.multiprocessors * resident);
        let share = even_share.max(plan.tile_steps.div_ceil(Self::MAX_PARTS)).max(2);
        let plan = Self { block_steps: Some(share), blocks: steps.div_ceil(share), ..plan };
        let fits = plan.partials_len() <= problem.partials_len;
        (fits && token_tiles <= Self::BAND_TILES).then(|| plan.with_ring(device))
    }

    /// The tiles and their steps, with no blocks and no ring yet.
    fn tiling(problem: Problem, tokens: u32, token_tiles: u32) -> Self {
        let packing = problem.packing;
        let columns = if packing.bits == 4 && tokens < 256 { 128 } else { 64 };
        let block_bytes = packing.code_bytes(columns) + packing.record_bytes(columns);
        Self {
            tokens,
            columns,
            weight_bytes: block_bytes as u32 * (Self::FEATURES / BLOCK_ROWS),
            tiles: problem.feature_tiles().saturating_mul(token_tiles),
            tile_steps: problem.columns.div_ceil(columns),
            block_steps: None,
            blocks: 0,
            cluster: 1,
            stages: 0,
            stages_in_flight: 0,
            shared_bytes: 0,
            is_regular: problem.is_regular,
            is_read_once: token_tiles == 1,
        }
    }

    fn with_ring(self, device: Device) -> Self {
        let resident = self.blocks.div_ceil(device.multiprocessors);
        let budget = if self.tokens < 128 { Self::SMALL_TILE_BYTES } else { device.shared_bytes };
        let staging = if self.is_staged() { Self::STAGING_BYTES } else { 0 };
        let stage_bytes = self.weight_bytes.next_multiple_of(KIB) + self.tokens * self.columns * 2;
        let stages = (budget / resident - Self::STATIC_BYTES - staging) / stage_bytes;
        let stages = stages.min(Self::MAX_STAGES);
        let in_flight = (Self::BYTES_IN_FLIGHT / resident).div_ceil(self.weight_bytes);
        let stages_in_flight = if self.tokens == 256 { stages } else { in_flight.min(stages) };
        Self { stages, stages_in_flight, shared_bytes: stages * stage_bytes + staging, ..self }
    }

    /// The further stages that may be in flight once the ring has been filled: as many again.
    pub fn later_in_flight(&self) -> u32 {
        self.stages_in_flight.min(self.stages - self.stages_in_flight)
    }

    pub fn threads(&self) -> u32 {
        if self.tokens == 256 { 384 } else { 320 }
    }

    /// The rows of one bulk copy of the input.
    pub fn box_tokens(&self) -> u32 {
        if self.tokens == 256 { 64 } else { self.tokens }
    }

    /// Whether the output leaves through shared memory.
    pub fn is_staged(&self) -> bool {
        self.is_regular && self.tokens >= 128 && self.block_steps.is_none()
    }

    /// The floats that the parts of split tiles take.
    pub fn partials_len(&self) -> usize {
        let parts = self.block_steps.map_or(0, |_| self.blocks as usize + self.tiles as usize);
        parts * (self.tokens * Self::FEATURES) as usize
    }
}

/// The blocks that a multiprocessor may hold. Unpacking has latencies that only a second one can
/// hide, where there are registers for it.
fn resident_blocks(problem: Problem, tokens: u32) -> u32 {
    let widest = if problem.packing.bits == 4 { 64 } else { 32 };
    if tokens <= widest && !problem.packing.is_bf16() { 2 } else { 1 }
}

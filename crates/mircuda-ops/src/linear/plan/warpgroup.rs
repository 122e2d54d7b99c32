//! See `kernels/linear/warpgroup.cuh`.

use super::{Device, KIB, Problem};
use crate::weight::BLOCK_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Warpgroup {
    pub tokens: u32,
    /// The columns of a step.
    pub columns: u32,
    pub tile_steps: u32,
    /// Each block's run of steps, unless blocks take whole tiles.
    pub block_steps: Option<u32>,
    pub stages: u32,
    pub stages_in_flight: u32,
    pub is_regular: bool,
    pub is_read_once: bool,
    /// The blocks that share their input.
    pub cluster: u32,
    pub blocks: u32,
    pub shared_bytes: u32,
}

impl Warpgroup {
    pub const TOKEN_TILES: [u32; 5] = [16, 32, 64, 128, 256];
    pub const FEATURES: u32 = 128;
    pub(super) const STATIC_BYTES: u32 = KIB;
    const MAX_STAGES: u32 = 16;
    const STAGING_BYTES: u32 = 32 * KIB;
    /// One thread adds the parts of an output.
    const MAX_PARTS: u32 = 16;
    /// Up to here, tiles are numbered in the plain order that `finish_sm90.cu` expects.
    const MAX_SPLIT_TOKEN_TILES: u32 = 8;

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

    /// The fastest of the plans that are possible.
    pub(super) fn choose(device: Device, problem: Problem) -> Self {
        let whole =
            |tokens| Self::new(device, problem, tokens, problem.rows.div_ceil(tokens), None);
        let widest =
            problem.rows.next_power_of_two().clamp(16, if problem.is_regular { 256 } else { 128 });
        let wholes =
            Self::TOKEN_TILES.into_iter().rev().filter(|&tokens| tokens <= widest).map(whole);
        let splits = wholes.clone().flat_map(|plan| {
            (1..=Self::resident(problem, plan.tokens).min(2_u32))
                .filter_map(move |resident| plan.split(device, problem, resident))
        });
        wholes.chain(splits).fold(whole(widest), |best, plan| {
            std::cmp::min_by_key(best, plan, |plan| plan.cycles(device, problem))
        })
    }

    /// The same tiles, with their steps dealt evenly to the blocks.
    fn split(&self, device: Device, problem: Problem, resident: u32) -> Option<Self> {
        let (tokens, token_tiles) = (self.tokens, problem.rows.div_ceil(self.tokens));
        let steps = self.tiles(problem).checked_mul(self.tile_steps)?;
        let even_share = steps.div_ceil(device.multiprocessors * resident);
        let share = even_share.max(self.tile_steps.div_ceil(Self::MAX_PARTS)).max(2);
        let plan = Self::new(device, problem, tokens, token_tiles, Some(share));
        let fits = plan.partials_len(problem) <= problem.partials_len;
        (fits && token_tiles <= Self::MAX_SPLIT_TOKEN_TILES).then_some(plan)
    }

    /// The blocks on a multiprocessor. Unpacking has latencies that only a second one can hide.
    fn resident(problem: Problem, tokens: u32) -> u32 {
        if tokens <= 32 && !problem.packing.is_bf16() { 2_u32 } else { 1 }
    }

    pub(super) fn new(
        device: Device,
        problem: Problem,
        tokens: u32,
        token_tiles: u32,
        block_steps: Option<u32>,
    ) -> Self {
        let columns = if problem.packing.bits == 4 && tokens < 256 { 128 } else { 64 };
        let (tile_steps, feature_tiles) =
            (problem.columns.div_ceil(columns), problem.feature_tiles());
        // An odd tile would leave its neighbour in the cluster idle.
        let wastes_little =
            feature_tiles.is_multiple_of(2) || (feature_tiles > 32 && !problem.packing.is_bf16());
        let cluster =
            if tokens == 256 && block_steps.is_none() && wastes_little { 2_u32 } else { 1 };
        let tiles = feature_tiles.next_multiple_of(cluster).saturating_mul(token_tiles);
        let blocks = match block_steps {
            Some(share) => (tiles * tile_steps).div_ceil(share),
            None => tiles
                .min(device.multiprocessors / cluster * cluster * Self::resident(problem, tokens)),
        };
        let plan = Self {
            tokens,
            columns,
            tile_steps,
            block_steps,
            stages: 0,
            stages_in_flight: 0,
            is_regular: problem.is_regular,
            is_read_once: token_tiles == 1,
            cluster,
            blocks,
            shared_bytes: 0,
        };
        let staging = if plan.is_staged() { Self::STAGING_BYTES } else { 0 };
        let stage_bytes = plan.weight_bytes(problem).next_multiple_of(KIB) + tokens * columns * 2;
        // Blocks that could share a multiprocessor would, and leave another one idle.
        let budget = if tokens < 128 {
            200_u32 * KIB / blocks.div_ceil(device.multiprocessors)
        } else {
            device.shared_bytes
        };
        let stages = ((budget - Self::STATIC_BYTES - staging) / stage_bytes).min(Self::MAX_STAGES);
        let in_flight = 48_u32 * KIB / blocks.div_ceil(device.multiprocessors);
        let stages_in_flight = if tokens == 256 {
            stages
        } else {
            in_flight.div_ceil(plan.weight_bytes(problem)).min(stages)
        };
        Self { stages, stages_in_flight, shared_bytes: stages * stage_bytes + staging, ..plan }
    }

    /// The floats that the parts of split tiles take.
    pub fn partials_len(&self, problem: Problem) -> usize {
        let parts = self.block_steps.map_or(0, |_| self.blocks + self.tiles(problem));
        parts as usize * (self.tokens * Self::FEATURES) as usize
    }

    fn tiles(&self, problem: Problem) -> u32 {
        problem.feature_tiles() * problem.rows.div_ceil(self.tokens)
    }

    /// The bytes of one step of a tile.
    fn weight_bytes(&self, Problem { packing, .. }: Problem) -> u32 {
        let bytes = packing.code_bytes(self.columns) + packing.record_bytes(self.columns);
        bytes as u32 * (Self::FEATURES / BLOCK_ROWS)
    }

    /// A rough time on an H100, which only has to rank plans.
    fn cycles(&self, device: Device, problem: Problem) -> u64 {
        const MEMORY_BYTES_A_CYCLE: u64 = 1700;
        const BLOCK_BYTES_A_CYCLE: u64 = 22;
        const STEP_LATENCY: u64 = 520;
        const CACHE_BYTES_A_CYCLE: u64 = 2500;
        let finish_launch: u64 = if problem.is_normed { 1500 } else { 3500_u32.into() };
        let [tokens, columns, tile_steps, bytes] =
            [self.tokens, self.columns, self.tile_steps, self.weight_bytes(problem)].map(u64::from);
        let token_tiles = problem.rows.div_ceil(self.tokens);
        let tokens = tokens
            .min(problem.rows.div_ceil(token_tiles).next_multiple_of(self.box_tokens()).into());
        // Tensor cores take 4 cycles a token for 64 columns, and each step has some to spare.
        let resident = self.blocks.div_ceil(device.multiprocessors);
        let multiplying = (tokens + 16) * columns / 16 * u64::from(resident);
        let step = multiplying.max(STEP_LATENCY).max(bytes / BLOCK_BYTES_A_CYCLE);
        let store = tokens * if self.is_regular { 12 } else { 300 };
        let reading =
            u64::from(problem.feature_tiles()) * tile_steps * bytes / MEMORY_BYTES_A_CYCLE;
        let Some(share) = self.block_steps else {
            let waves = self.tiles(problem).div_ceil(self.blocks);
            return reading.max(u64::from(waves) * (tile_steps * step + store));
        };
        let exchange = self.partials_len(problem) as u64 * 8 / CACHE_BYTES_A_CYCLE;
        reading.max(u64::from(share) * step) + exchange + finish_launch
    }
}

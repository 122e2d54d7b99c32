//! Estimates a warpgroup product's time on an H100. It only has to rank plans.

use super::{Device, Problem, Warpgroup};

const MEMORY_BYTES_A_CYCLE: u64 = 1700;
/// What one multiprocessor can draw from memory, and all of them from the L2 cache.
const BLOCK_BYTES_A_CYCLE: u64 = 22;
const CACHE_BYTES_A_CYCLE: u64 = 2500;
/// A step's waits and unpacking take this long however few tokens it has.
const STEP_LATENCY: u64 = 520;
/// The launch that adds the parts of a split, and what it adds to a norm that it replaces.
const FINISH: u64 = 3500;
const FINISH_BEYOND_NORM: u64 = 1500;
const REGULAR_STORE_A_TOKEN: u64 = 12;
const OTHER_STORE_A_TOKEN: u64 = 300;

impl Warpgroup {
    pub(super) fn cycles(&self, device: Device, problem: Problem) -> u64 {
        let mean_tokens = problem.rows.div_ceil(problem.rows.div_ceil(self.tokens));
        let tokens = u64::from(mean_tokens.next_multiple_of(self.box_tokens()));
        let [columns, tile_steps, bytes] =
            [self.columns, self.tile_steps, self.weight_bytes].map(u64::from);
        let reading =
            u64::from(problem.feature_tiles()) * tile_steps * bytes / MEMORY_BYTES_A_CYCLE;

        // Tensor cores take a cycle for a token's 16 columns, and idle for about 16 tokens.
        let resident = u64::from(self.blocks.div_ceil(device.multiprocessors));
        let multiplying = (tokens + 16) * columns / 16 * resident;
        let step = multiplying.max(STEP_LATENCY).max(bytes / BLOCK_BYTES_A_CYCLE);

        let Some(share) = self.block_steps else {
            let store = if self.is_regular { REGULAR_STORE_A_TOKEN } else { OTHER_STORE_A_TOKEN };
            let waves = u64::from(self.tiles.div_ceil(self.blocks));
            // A last wave of a few tiles leaves the memory idle.
            let before_last =
                reading * (waves - 1) * u64::from(self.blocks) / u64::from(self.tiles);
            let with_last = before_last + tile_steps * STEP_LATENCY;
            return reading.max(with_last).max(waves * (tile_steps * step + tokens * store));
        };
        let written_and_read = 2 * (self.partials_len() * size_of::<f32>()) as u64;
        let finish = if problem.is_normed { FINISH_BEYOND_NORM } else { FINISH };
        reading.max(u64::from(share) * step) + written_and_read / CACHE_BYTES_A_CYCLE + finish
    }
}

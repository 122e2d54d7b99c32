//! Estimates a warpgroup product's time on an H100. It only has to rank plans.

use super::division::Cut;
use super::{Device, Division, Problem, Warpgroup};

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
/// Putting the sums of a part aside, and fetching them again.
const FOLD_A_TOKEN: u64 = 16;

impl Warpgroup {
    pub(super) fn cycles(&self, device: Device, problem: Problem) -> u64 {
        let Division { tokens, tiles, tile_steps, blocks, cut } = self.division;
        let mean_tokens = problem.rows.div_ceil(problem.rows.div_ceil(tokens));
        let tokens =
            mean_tokens.next_multiple_of(if mean_tokens > 128 { 32 } else { self.box_tokens() });
        let [tokens, tiles, tile_steps, blocks, bytes, resident] =
            [tokens, tiles, tile_steps, blocks, self.weight_bytes, self.resident].map(u64::from);
        let reading =
            u64::from(problem.feature_tiles()) * tile_steps * bytes / MEMORY_BYTES_A_CYCLE;

        // Tensor cores take a cycle for 32 bytes of a token, and idle for about 16 tokens.
        let multiplying = (tokens + 16) * u64::from(self.token_bytes()) / 32 * resident;
        let step = multiplying.max(STEP_LATENCY).max(bytes / BLOCK_BYTES_A_CYCLE);

        let folds = match cut {
            Cut::None => 0,
            Cut::Within(run) => tile_steps / u64::from(run) - 1,
            Cut::Across(run) => {
                let waves = blocks.div_ceil(u64::from(device.multiprocessors) * resident);
                let written_and_read = 2 * (self.division.partials_len() * size_of::<f32>()) as u64;
                let finish = if problem.is_normed { FINISH_BEYOND_NORM } else { FINISH };
                let exchange = written_and_read / CACHE_BYTES_A_CYCLE + finish;
                return reading.max(waves * u64::from(run) * step) + exchange;
            }
        };
        let store = if self.is_regular { REGULAR_STORE_A_TOKEN } else { OTHER_STORE_A_TOKEN };
        let (waves, ending) = (tiles.div_ceil(blocks), tokens * (store + folds * FOLD_A_TOKEN));
        // A last wave of a few tiles leaves the memory idle.
        let with_last = reading * (waves - 1) * blocks / tiles + tile_steps * STEP_LATENCY;
        reading.max(with_last).max(waves * (tile_steps * step + ending))
    }
}

//! Estimates a warpgroup product's time on an H100. It only has to rank plans.
//!
//! The constants are a fit to the times of every plan, for the projections of five models at 12 to 224 rows.

use super::division::Cut;
use super::{Device, Division, Problem, Warpgroup};

const MEMORY_BYTES_A_CYCLE: u64 = 1600;
/// What one block can draw from memory, and one multiprocessor from the L2 cache.
const BLOCK_BYTES_A_CYCLE: u64 = 24;
const CACHED_BYTES_A_CYCLE: u64 = 36;
const EXCHANGED_BYTES_A_CYCLE: u64 = 2100;
/// A step's waits and unpacking take this long however few tokens it has.
const STEP_LATENCY: u64 = 570;
/// The launch that adds the parts of a split, what it adds to a norm that it replaces, and what each part adds.
const FINISH: u64 = 1250;
const FINISH_BEYOND_NORM: u64 = 600;
const FINISH_A_PART: u64 = 220;
const SAVED_BY_JOINING: u64 = 600;
/// A block that goes on with a second tile empties its pipeline.
const SECOND_TILE: u64 = 950;
const REGULAR_STORE_A_TOKEN: u64 = 22;
const OTHER_STORE_A_TOKEN: u64 = 300;
/// Putting the sums of a part aside, and fetching them again.
const FOLD_A_TOKEN: u64 = 16;

impl Warpgroup {
    pub(super) fn cycles(&self, device: Device, problem: Problem) -> u64 {
        let Division { tiles, tile_steps, blocks, cut, .. } = self.division;
        let token_tiles = problem.rows.div_ceil(self.patch_tokens);
        let mean_tokens = problem.rows.div_ceil(token_tiles);
        let tokens =
            mean_tokens.next_multiple_of(if mean_tokens > 128 { 32 } else { self.box_tokens() });
        let [tokens, tiles, tile_steps, blocks, bytes, resident] =
            [tokens, tiles, tile_steps, blocks, self.weight_bytes, self.resident].map(u64::from);
        // Weights that several tiles read are not all still in the cache.
        let reading =
            u64::from(problem.feature_tiles()) * tile_steps * bytes / MEMORY_BYTES_A_CYCLE;
        let reading = reading + u64::from(token_tiles > 1) * reading / 4;
        // One block of the narrowest tile does not unpack 4 bits as fast as they arrive.
        let lags = self.division.tokens == 16 && resident == 1 && problem.packing.bits == 4;
        let reading = reading + u64::from(lags) * reading * 2 / 25;
        let step = (self.busy_cycles(tokens) * resident)
            .max(STEP_LATENCY)
            .max(bytes / BLOCK_BYTES_A_CYCLE);
        let store = if self.is_regular { REGULAR_STORE_A_TOKEN } else { OTHER_STORE_A_TOKEN };

        let folds = match cut {
            Cut::None => 0,
            Cut::Within(run) => tile_steps / u64::from(run) - 1,
            Cut::Across(run) => {
                let waves = blocks.div_ceil(u64::from(device.multiprocessors) * resident);
                let ending = self.finishing(problem, tokens, run)
                    - u64::from(self.joins_halves()) * SAVED_BY_JOINING;
                return reading.max(waves * u64::from(run) * step) + ending;
            }
        };
        let (waves, ending) = (tiles.div_ceil(blocks), tokens * (store + folds * FOLD_A_TOKEN));
        // A last wave of a few tiles leaves the memory idle.
        let with_last = reading * (waves - 1) * blocks / tiles + tile_steps * STEP_LATENCY;
        reading.max(with_last).max(waves * (tile_steps * step + ending))
    }

    /// What a step of so many `tokens` takes of its multiprocessor: of the tensor cores, or of its way to the cache.
    fn busy_cycles(&self, tokens: u64) -> u64 {
        // Tensor cores take a cycle for 32 bytes of a token, and idle for about 14 tokens.
        let multiplying = (tokens + 14) * u64::from(self.token_bytes()) / 32;
        // Blocks that are at the same columns share their reads of the input, and the widest tile's pairs more so.
        let input = tokens * u64::from(self.token_bytes());
        let fetched =
            match (self.division.is_aligned(), self.division.tokens == 256 && self.cluster == 2) {
                (false, _) => input * 5 / 4,
                (true, is_paired) => input >> u32::from(is_paired),
            };
        multiplying.max((u64::from(self.weight_bytes) + fetched) / CACHED_BYTES_A_CYCLE)
    }

    /// From the end of the last step, for parts of `run` steps.
    fn finishing(&self, problem: Problem, tokens: u64, run: u32) -> u64 {
        let Division { tiles, tile_steps, blocks, .. } = self.division;
        let straddles = u64::from(!self.division.is_aligned());
        let floats = (u64::from(blocks) + straddles * u64::from(tiles)) * tokens * 128;
        let launch = if problem.is_normed { FINISH_BEYOND_NORM } else { FINISH };
        2 * floats * size_of::<f32>() as u64 / EXCHANGED_BYTES_A_CYCLE
            + launch
            + FINISH_A_PART * u64::from(tile_steps.div_ceil(run))
            + SECOND_TILE * straddles
    }
}

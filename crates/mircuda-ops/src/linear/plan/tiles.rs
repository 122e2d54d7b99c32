//! The plans of the kernels for many rows.

use super::{Device, KIB, Problem};

/// The most shared memory with which two blocks fit on a Hopper multiprocessor, so that the next
/// kernel can start loading its weights beside this one.
const HALF_OF_HOPPER: u32 = 113 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tiles {
    Warpgroup(Warpgroup),
    /// See `kernels/include/tiled_product.cuh`.
    Portable {
        blocks: u32,
    },
}

impl Tiles {
    pub const PORTABLE_TOKENS: u32 = 128;
    pub const PORTABLE_THREADS: u32 = 256;
    pub const PORTABLE_SHARED_BYTES: u32 = 96 * KIB;

    pub fn new(device: Device, problem: Problem) -> Self {
        if problem.is_aligned && device.has_warpgroups {
            return Self::Warpgroup(Warpgroup::new(device, problem));
        }
        Self::Portable { blocks: Self::portable_blocks(problem) }
    }

    pub fn portable_blocks(problem: Problem) -> u32 {
        problem.feature_tiles() * problem.rows.div_ceil(Self::PORTABLE_TOKENS)
    }

    /// For up to `groups` groups of up to `tokens` rows. Only the warpgroup kernel has a choice of
    /// those, and its widest tile must be staged.
    pub fn grouped(device: Device, problem: Problem, tokens: u32, groups: u32) -> Self {
        let tiles = problem.feature_tiles().saturating_mul(groups);
        if problem.is_aligned && device.has_warpgroups {
            return Self::Warpgroup(Warpgroup::with_tiles(device, problem, tokens, tiles, 1));
        }
        Self::Portable { blocks: tiles }
    }
}

impl Problem {
    fn feature_tiles(&self) -> u32 {
        self.features.div_ceil(Warpgroup::FEATURES)
    }

    /// Unpacking has latencies that only a second block on the multiprocessor can hide.
    fn resident_blocks(&self, device: Device, tokens: u32) -> u32 {
        device.multiprocessors * if tokens < 128 && !self.packing.is_bf16() { 2 } else { 1 }
    }
}

/// See `kernels/linear/warpgroup.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Warpgroup {
    pub tokens: u32,
    pub splits: u32,
    pub stages: u32,
    pub is_staged: bool,
    pub blocks: u32,
    pub shared_bytes: u32,
}

impl Warpgroup {
    pub const TOKEN_TILES: [u32; 5] = [16, 32, 64, 128, 256];
    pub const FEATURES: u32 = 128;
    pub const COLUMNS: u32 = 64;
    const MAX_STAGES: u32 = 16;
    const MAX_SPLITS: u32 = 8;
    /// A split with fewer steps than this spends more on its reduction than it saves.
    const MIN_SPLIT_STEPS: u32 = 4;
    const STAGING_BYTES: u32 = 32 * KIB;
    pub(super) const STATIC_BYTES: u32 = KIB;

    pub fn threads(&self) -> u32 {
        if self.tokens == 256 { 384 } else { 288 }
    }

    fn new(device: Device, problem: Problem) -> Self {
        let tiles = |tokens| problem.feature_tiles() * problem.rows.div_ceil(tokens);
        // A tile costs its tokens, plus about 32 tokens' worth for loading its weights.
        let cost = |tokens| {
            u64::from(tiles(tokens).div_ceil(device.multiprocessors)) * u64::from(tokens + 32)
        };
        let tokens = match problem.rows {
            ..=128 => problem.rows.next_power_of_two().max(16),
            _ if problem.can_stage && cost(256) < cost(128) => 256,
            _ => 128,
        };
        let steps = problem.columns.div_ceil(Self::COLUMNS);
        let wanted = (problem.resident_blocks(device, tokens) / tiles(tokens))
            .min(steps / Self::MIN_SPLIT_STEPS);
        let splits = if tokens == 256 { 1 } else { 1 << wanted.clamp(1, Self::MAX_SPLITS).ilog2() };
        Self::with_tiles(device, problem, tokens, tiles(tokens), splits)
    }

    fn with_tiles(device: Device, problem: Problem, tokens: u32, tiles: u32, splits: u32) -> Self {
        let is_staged = problem.can_stage && tokens >= 128 && splits == 1;

        let staging = if is_staged { Self::STAGING_BYTES } else { 0 };
        let is_small = tokens < 128 || splits > 1;
        let budget = if is_small { HALF_OF_HOPPER } else { device.shared_bytes };
        let tile_bytes =
            problem.packing.code_bytes(Self::COLUMNS) + problem.packing.record_bytes(Self::COLUMNS);
        let weight_bytes = (tile_bytes as u32 * Self::FEATURES / 16).next_multiple_of(KIB);
        let stage_bytes = weight_bytes + tokens * Self::COLUMNS * 2;
        let stages = ((budget - Self::STATIC_BYTES - staging) / stage_bytes).min(Self::MAX_STAGES);
        Self {
            tokens,
            splits,
            stages,
            is_staged,
            blocks: tiles.min(problem.resident_blocks(device, tokens)) * splits,
            shared_bytes: stages * stage_bytes + staging,
        }
    }
}

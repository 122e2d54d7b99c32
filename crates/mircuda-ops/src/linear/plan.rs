//! Chooses the kernel of a product and its launch, as a pure function of device and shape.

use mircuda::{Context, KernelPath};

use crate::weight::Packing;

const KIB: u32 = 1024;

/// The most shared memory with which two blocks fit on a Hopper multiprocessor, so that the next
/// kernel can start loading its weights beside this one.
const HALF_OF_HOPPER: u32 = 113 * KIB;

#[derive(Clone, Copy, Debug)]
pub(super) struct Device {
    pub multiprocessors: u32,
    pub shared_bytes: u32,
    pub has_warpgroups: bool,
}

impl Device {
    pub fn of(context: &Context) -> Self {
        Self {
            multiprocessors: context.device().multiprocessors as u32,
            shared_bytes: context.device().shared_memory_per_block as u32,
            has_warpgroups: context.kernel_path() == KernelPath::Tuned,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub rows: u32,
    pub features: u32,
    pub columns: u32,
    pub packing: Packing,
    /// Every row of the input and of the weight starts at a multiple of 16 bytes.
    pub is_aligned: bool,
    /// A bulk copy can write the output: it is aligned BF16, with no softcap.
    pub can_stage: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Streaming(Streaming),
    Warpgroup(Warpgroup),
    Tiled,
}

impl Plan {
    pub fn choose(device: Device, problem: Problem) -> Self {
        if problem.is_aligned && problem.rows <= Streaming::MAX_ROWS {
            let streaming = Streaming::new(device, problem);
            if !device.has_warpgroups || streaming.shared_bytes <= Streaming::MAX_HOPPER_BYTES {
                return Self::Streaming(streaming);
            }
        }
        if problem.is_aligned && device.has_warpgroups {
            return Self::Warpgroup(Warpgroup::new(device, problem));
        }
        Self::Tiled
    }
}

/// See `kernels/linear/streaming.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Streaming {
    pub blocks: u32,
    pub panel_rounds: u32,
    pub stages: u32,
    pub shared_bytes: u32,
}

impl Streaming {
    pub const THREADS: u32 = 256;
    const MAX_ROWS: u32 = 8;
    const MAX_STAGES: u32 = 4;
    /// Every block stages the whole input. Past this size the warpgroup kernel is faster.
    const MAX_HOPPER_BYTES: u32 = 140 * KIB;
    const WARPS: u32 = Self::THREADS / 32;
    const STATIC_BYTES: u32 = 9 * KIB;
    const ROW_PADDING_BYTES: u32 = 16;

    fn new(device: Device, Problem { rows, features, columns, packing, .. }: Problem) -> Self {
        // A slice has up to 2 KiB of values or codes.
        let slice_columns = 1024 / packing.bits.next_power_of_two().max(4);
        let slice_bytes =
            (packing.code_bytes(slice_columns) + packing.record_bytes(slice_columns)) as u32;
        let round_columns = Self::WARPS * slice_columns;
        // The ring leaves room for at least one round of the input.
        let least_panel = rows * (round_columns * 2 + Self::ROW_PADDING_BYTES);
        let fitting_stages =
            (device.shared_bytes - Self::STATIC_BYTES - least_panel) / (Self::WARPS * slice_bytes);
        let stages = fitting_stages.min(Self::MAX_STAGES);
        let ring_bytes = Self::WARPS * stages * slice_bytes;

        let room = device.shared_bytes - ring_bytes - Self::STATIC_BYTES;
        let fitting_rounds = (room / rows - Self::ROW_PADDING_BYTES) / (round_columns * 2);
        let panel_rounds = columns.div_ceil(round_columns).min(fitting_rounds);
        let shared_bytes =
            ring_bytes + rows * (panel_rounds * round_columns * 2 + Self::ROW_PADDING_BYTES);
        // A second block keeps a multiprocessor's loads in flight while the first reduces a tile.
        let resident = (device.shared_bytes / (shared_bytes + Self::STATIC_BYTES)).min(2);
        let blocks = features.div_ceil(16).min(device.multiprocessors * resident);
        Self { blocks, panel_rounds, stages, shared_bytes }
    }
}

/// See `kernels/linear/warpgroup.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Warpgroup {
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
    const STATIC_BYTES: u32 = KIB;

    pub fn threads(&self) -> u32 {
        if self.tokens == 256 { 384 } else { 288 }
    }

    fn new(device: Device, problem: Problem) -> Self {
        let tiles =
            |tokens| problem.features.div_ceil(Self::FEATURES) * problem.rows.div_ceil(tokens);
        // A tile costs its tokens, plus about 32 tokens' worth for loading its weights.
        let cost = |tokens| {
            u64::from(tiles(tokens).div_ceil(device.multiprocessors)) * u64::from(tokens + 32)
        };
        let tokens = match problem.rows {
            ..=128 => problem.rows.next_power_of_two().max(16),
            _ if problem.can_stage && cost(256) < cost(128) => 256,
            _ => 128,
        };

        // Unpacking has latencies that only a second block on the multiprocessor can hide.
        let resident = if tokens < 128 && !problem.packing.is_bf16() { 2 } else { 1 };
        let steps = problem.columns.div_ceil(Self::COLUMNS);
        let wanted =
            (device.multiprocessors * resident / tiles(tokens)).min(steps / Self::MIN_SPLIT_STEPS);
        let splits = if tokens == 256 { 1 } else { 1 << wanted.clamp(1, Self::MAX_SPLITS).ilog2() };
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
            blocks: tiles(tokens).min(device.multiprocessors * resident) * splits,
            shared_bytes: stages * stage_bytes + staging,
        }
    }
}

/// See `kernels/include/tiled_product.cuh`.
pub(super) struct Tiled;

impl Tiled {
    pub const THREADS: u32 = 256;
    pub const SHARED_BYTES: u32 = 96 * KIB;

    pub fn blocks(rows: u32, features: u32) -> u32 {
        rows.div_ceil(128) * features.div_ceil(128)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{AffineOffset, Encoding};

    const HOPPER: Device =
        Device { multiprocessors: 132, shared_bytes: 227 * KIB, has_warpgroups: true };
    const SMALL_AMPERE: Device =
        Device { multiprocessors: 28, shared_bytes: 99 * KIB, has_warpgroups: false };

    fn aligned(rows: u32, features: u32, columns: u32) -> Problem {
        Problem {
            rows,
            features,
            columns,
            packing: Packing::new(Encoding::Bf16, columns),
            is_aligned: true,
            can_stage: true,
        }
    }

    #[test]
    fn each_phase_gets_its_kernel() {
        assert!(matches!(Plan::choose(HOPPER, aligned(1, 4096, 14336)), Plan::Streaming(_)));
        assert!(matches!(
            Plan::choose(HOPPER, aligned(32, 4096, 4096)),
            Plan::Warpgroup(Warpgroup { tokens: 32, splits: 4, .. })
        ));
        assert!(matches!(
            Plan::choose(HOPPER, aligned(2048, 4096, 4096)),
            Plan::Warpgroup(Warpgroup { tokens: 256, is_staged: true, .. })
        ));
        assert!(matches!(Plan::choose(SMALL_AMPERE, aligned(2048, 4096, 4096)), Plan::Tiled));
        let unaligned = Problem { is_aligned: false, ..aligned(1, 4096, 4097) };
        assert!(matches!(Plan::choose(HOPPER, unaligned), Plan::Tiled));
    }

    proptest! {
        #[test]
        fn plans_meet_what_their_kernels_assume(
            rows in prop_oneof![1u32..12, 1u32..300, 1u32..70_000],
            features in prop_oneof![1u32..9000, 1u32..300_000],
            chunks in 1u32..8000,
            can_stage: bool,
            encoding in prop_oneof![
                prop::sample::select(&[Encoding::Bf16, Encoding::NvFp4, Encoding::MxFp8]),
                (prop::sample::select(&[2, 3, 4, 5, 6, 8]), 5..9).prop_map(|(bits, shift)| {
                    Encoding::Affine { bits, group_size: 1_usize << shift, offset: AffineOffset::Bias }
                }),
            ],
            device in prop::sample::select(&[HOPPER, SMALL_AMPERE]),
        ) {
            let packing = Packing::new(encoding, chunks * 8);
            let problem = Problem { can_stage, packing, ..aligned(rows, features, chunks * 8) };
            match Plan::choose(device, problem) {
                Plan::Streaming(plan) => {
                    prop_assert!(plan.panel_rounds >= 1 && (2..=4).contains(&plan.stages));
                    prop_assert!( plan.blocks <= features.div_ceil(16));
                    prop_assert!(plan.shared_bytes + Streaming::STATIC_BYTES <= device.shared_bytes);
                }
                Plan::Warpgroup(plan) => {
                    let tiles = features.div_ceil(128) * rows.div_ceil(plan.tokens);
                    prop_assert!(Warpgroup::TOKEN_TILES.contains(&plan.tokens) && plan.stages >= 2);
                    prop_assert!(plan.shared_bytes + Warpgroup::STATIC_BYTES <= device.shared_bytes);
                    prop_assert!(plan.splits <= chunks.div_ceil(8) && plan.blocks <= tiles * plan.splits);
                    prop_assert!(plan.tokens < 256 || plan.is_staged);
                    prop_assert!(can_stage || !plan.is_staged);
                    if plan.splits > 1 {
                        prop_assert_eq!(plan.blocks, tiles * plan.splits);
                        prop_assert!(!plan.is_staged && plan.shared_bytes >= plan.tokens * 128 * 4);
                    }
                }
                Plan::Tiled => prop_assert!(!device.has_warpgroups),
            }
        }
    }
}

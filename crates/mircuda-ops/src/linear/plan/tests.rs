use proptest::prelude::*;

use super::division::Cut;
use super::*;
use crate::{AffineOffset, Encoding};

const HOPPER: Device =
    Device { multiprocessors: 132, shared_bytes: 227 * KIB, has_warpgroups: true, overlaps: true };
const SMALL_AMPERE: Device =
    Device { multiprocessors: 28, shared_bytes: 99 * KIB, has_warpgroups: false, overlaps: false };

const FP8: Encoding = Encoding::Fp8 { group_size: Some(128) };

fn aligned(rows: u32, features: u32, columns: u32) -> Problem {
    Problem {
        rows,
        features,
        columns,
        packing: Packing::new(Encoding::Dense, columns),
        input: Input::Bf16,
        is_aligned: true,
        is_regular: true,
        partials_len: 1 << 23,
        has_norm: false,
        is_normed: false,
        is_deterministic: false,
    }
}

#[test]
fn each_phase_gets_its_kernel() {
    assert!(matches!(Plan::choose(HOPPER, aligned(1, 4096, 14336)), Plan::Vector(_)));
    assert!(matches!(Plan::choose(HOPPER, aligned(6, 4096, 4096)), Plan::Streaming(_)));
    assert!(matches!(
        Plan::choose(HOPPER, aligned(32, 4096, 4096)),
        Plan::Tiles(Tiles::Warpgroup(Warpgroup {
            division: Division { tokens: 32, cut: Cut::Across(_), .. },
            ..
        }))
    ));
    assert!(matches!(
        Plan::choose(HOPPER, aligned(2048, 4096, 4096)),
        Plan::Tiles(Tiles::Warpgroup(Warpgroup {
            division: Division { tokens: 256, .. },
            cluster: 2,
            ..
        }))
    ));
    assert!(matches!(
        Plan::choose(SMALL_AMPERE, aligned(2048, 4096, 4096)),
        Plan::Tiles(Tiles::Portable { .. })
    ));
    let unaligned = Problem { is_aligned: false, ..aligned(1, 4096, 4097) };
    assert!(matches!(Plan::choose(HOPPER, unaligned), Plan::Tiles(Tiles::Portable { .. })));
}

#[test]
fn a_small_product_leaves_room_unless_its_tiles_divide_badly() {
    let vector = |problem| {
        let plan = Plan::vector(HOPPER, problem).unwrap();
        (plan.blocks, plan.shared_bytes + Vector::STATIC_BYTES)
    };
    let streaming = |problem| {
        let plan = Plan::streaming(HOPPER, problem).unwrap();
        (plan.blocks, plan.shared_bytes + Streaming::STATIC_BYTES)
    };
    for plan in [vector, streaming] {
        let [even, router, uneven] = [2048, 128, 2816].map(|it| plan(aligned(1, it, 1024)));
        assert_eq!([even.0, router.0, uneven.0], [128, 8, 176]);
        let room = HOPPER.shared_bytes + KIB;
        assert!(even.1 + router.1 <= room && 2 * even.1 > room);
    }
}

#[test]
fn a_large_product_has_no_room_for_a_third_block() {
    for encoding in [Encoding::Dense, Encoding::NvFp4, Encoding::Fp8 { group_size: None }] {
        let problem = Problem { packing: Packing::new(encoding, 4096), ..aligned(1, 28672, 4096) };
        let plan = Plan::vector(HOPPER, problem).unwrap();
        assert_eq!(plan.blocks, 264);
        assert!(3 * (plan.shared_bytes + 2 * KIB) > HOPPER.shared_bytes + KIB, "{encoding:?}");
    }
}

#[test]
fn a_narrower_tile_fills_the_last_wave() {
    let rows_of_tile =
        |features| Warpgroup::choose(HOPPER, aligned(2048, features, 4096)).patch_tokens;
    assert_eq!([3072, 4096].map(rows_of_tile), [192, 256]);
}

#[test]
fn a_router_of_a_prompt_is_split_to_fill_the_gpu() {
    for (rows, experts) in [(2048, 128), (1100, 256)] {
        let router = Problem { is_regular: false, ..aligned(rows, experts, 2048) };
        let division = Warpgroup::choose(HOPPER, router).division;
        let has_bands = rows.div_ceil(division.tokens) > Division::BAND_TILES;
        assert!(division.is_across_blocks() && has_bands, "{division:?}");
    }
}

#[test]
fn long_rows_travel_with_the_weights() {
    let vector = Plan::choose(HOPPER, aligned(3, 4400, 8200));
    assert!(matches!(vector, Plan::Vector(Vector { has_panel: false, .. })));
    let portable = Device { has_warpgroups: false, overlaps: false, ..HOPPER };
    let streaming = Plan::choose(portable, aligned(7, 2200, 6152));
    assert!(matches!(streaming, Plan::Streaming(Streaming { carries_input: true, .. })));
}

proptest! {
    #[test]
    fn plans_meet_what_their_kernels_assume(
        rows in prop_oneof![1u32..12, 1u32..300, 1u32..70_000],
        features in prop_oneof![1u32..9000, 1u32..300_000],
        chunks in 1u32..8000,
        is_regular: bool,
        has_norm: bool,
        is_deterministic: bool,
        partials_len in prop::sample::select(&[0, 1 << 20, 1 << 23]),
        encoding in prop_oneof![
            prop::sample::select(&[Encoding::Dense, Encoding::NvFp4, Encoding::MxFp8, FP8]),
            prop::sample::select(&Encoding::NESTED),
            (prop::sample::select(&[2, 3, 4, 5, 6, 8]), 5..9).prop_map(|(bits, shift)| {
                Encoding::Affine { bits, group_size: 1_usize << shift, offset: AffineOffset::Bias }
            }),
        ],
        is_special: bool,
        device in prop::sample::select(&[HOPPER, SMALL_AMPERE]),
    ) {
        let columns = chunks * if is_deterministic { 128 } else { 8 };
        let (packing, input) = match encoding {
            Encoding::Dense if is_special => (Packing::COMPACT, Input::Bf16),
            FP8 if is_special && device.has_warpgroups => (Packing::new(FP8, columns), Input::ScaledSteps),
            _ => (Packing::new(encoding, columns), Input::Bf16),
        };
        let problem = Problem {
            is_regular, has_norm, is_deterministic, partials_len, packing, input, ..aligned(rows, features, columns)
        };
        let plan = match Plan::choose(device, problem) {
            Plan::Vector(plan) => {
                prop_assert!(rows <= 4 && (1..=plan.team).contains(&plan.full_blocks));
                prop_assert_eq!(plan.team * (plan.block_tiles - 1) + plan.full_blocks, features.div_ceil(16));
                prop_assert!(plan.block_tiles > 1 || plan.full_blocks == plan.team);
                prop_assert!(plan.shared_bytes + Vector::STATIC_BYTES <= device.shared_bytes);
                return Ok(());
            }
            Plan::Streaming(plan) => {
                prop_assert!(plan.panel_slices >= 1 && (2..=7).contains(&plan.stages));
                prop_assert!(plan.team <= features.div_ceil(16));
                prop_assert_eq!(plan.blocks, plan.team * rows.div_ceil(8));
                prop_assert!(plan.shared_bytes + Streaming::STATIC_BYTES <= device.shared_bytes);
                return Ok(());
            }
            Plan::Tiles(plan) => plan,
        };
        let division @ Division { tokens, tile_steps, blocks, .. } = plan.division();
        prop_assert!(blocks > 0 && division.partials_len() <= partials_len);
        if let Cut::Across(run) = division.cut {
            prop_assert_eq!(blocks, (features.div_ceil(128) * rows.div_ceil(tokens) * tile_steps).div_ceil(run));
        }
        if is_deterministic {
            prop_assert_eq!(parts(plan), parts(Tiles::new(device, Problem { rows: 1, ..problem })));
        }
        match plan {
            Tiles::Warpgroup(plan) => {
                prop_assert!(Warpgroup::TOKEN_TILES.contains(&tokens) && plan.stages >= 2);
                prop_assert!(plan.shared_bytes + Warpgroup::STATIC_BYTES <= device.shared_bytes);
                prop_assert!((1..=plan.stages).contains(&plan.stages_in_flight));
                prop_assert!(plan.stages_in_flight + plan.later_in_flight() <= plan.stages);
                prop_assert!(blocks.is_multiple_of(plan.cluster));
                prop_assert!(!plan.joins_halves() || (blocks == 2 * division.tiles && tokens <= 64));
                prop_assert!(tokens < 256 || is_regular);
                prop_assert!(tokens >= Warpgroup::FOLDING_TOKENS || !matches!(division.cut, Cut::Within(_)));
            }
            Tiles::Portable(plan) => {
                prop_assert!(!device.has_warpgroups && Tiled::TOKEN_TILES.contains(&tokens));
                prop_assert!((2..=8).contains(&plan.stages) && plan.shared_bytes <= device.shared_bytes);
            }
        }
    }
}

/// The equal parts into which a plan cuts each sum.
fn parts(plan: Tiles) -> u32 {
    let Division { tile_steps, cut, .. } = plan.division();
    let (Cut::Within(run) | Cut::Across(run)) = cut else { return 1 };
    assert!(tile_steps.is_multiple_of(run));
    tile_steps / run
}

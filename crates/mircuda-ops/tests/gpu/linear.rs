use mircuda::bf16;
use mircuda_ops::AffineOffset::{Bias, ZeroPoint};
use mircuda_ops::{
    Encoding, Epilogue, GatedActivation, Linear, LinearInput, LinearScratch, NormedOutput,
    WeightLayout,
};

use crate::linear_case::{Case, check, shape};
use crate::quantized_host::affine;
use crate::support::{BF16_ROUNDING, HostNorm, assert_close, assert_refused, gpus};

/// Reaches the vector and streaming kernels, and every token tile of the warpgroup kernel.
pub const ROWS: [usize; 9] = [1, 2, 5, 8, 9, 31, 64, 100, 300];

#[test]
#[ignore = "needs a GPU"]
fn products_match_at_awkward_shapes() {
    let shapes = [(1, 192), (2736, 576), (77, 8), (130, 2056)];
    check(
        shapes
            .into_iter()
            .flat_map(|(features, columns)| ROWS.map(|rows| shape(rows, features, columns))),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_take_several_tiles_and_panels() {
    let normed = |case| Case { norm: true, ..case };
    check([
        shape(1, 9001, 1032),
        shape(40, 17_000, 136),
        normed(shape(8, 2200, 10_248)),
        shape(3, 2200, 30_000),
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn slices_of_a_few_long_rows_carry_their_input() {
    let cases =
        [shape(2, 2200, 12_008), shape(3, 4400, 8200), shape(4, 2200, 6152), shape(7, 2200, 6152)];
    check(cases.into_iter().flat_map(|case| {
        [
            Case { residual: true, ..case },
            Case { encoding: Some(Encoding::Fp8 { group_size: None }), ..case },
        ]
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn the_widest_tile_takes_any_number_of_tokens() {
    // So many features make one wave of whole tiles, and two of any others.
    let cases = [129, 145, 161, 177, 193, 209, 225].map(|rows| shape(rows, 16_648, 64));
    let longer = [1, 65, 129, 161, 193, 225].map(|last| shape(256 + last, 8456, 64));
    let cases = cases.into_iter().chain(longer);
    check(cases.flat_map(|case| [case, Case { encoding: Some(Encoding::NvFp4), ..case }]));
}

#[test]
#[ignore = "needs a GPU"]
fn tiles_of_three_quarters_match_in_each_format_with_a_widest_tile_of_its_own() {
    let groups =
        [32, 128].into_iter().flat_map(|size| [Bias, ZeroPoint].map(|it| affine(4, size, it)));
    let encodings = groups.chain([Encoding::NvFp4, Encoding::MxFp4]).map(Some).chain([None]);
    check(encodings.map(|encoding| Case { encoding, residual: true, ..shape(2000, 3064, 128) }));
}

#[test]
#[ignore = "needs a GPU"]
fn up_to_four_rows_match_with_many_tiles_or_few_slices_for_a_block() {
    let activation = Some(GatedActivation::Silu);
    let shapes = [(50_008, 136), (4104, 2568), (40, 5128)];
    let cases =
        (1..=4).flat_map(|rows| shapes.map(|(features, columns)| shape(rows, features, columns)));
    check(cases.flat_map(|case| {
        [Case { residual: true, bias: true, ..case }, Case { norm: true, activation, ..case }]
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn unaligned_operands_match() {
    let shifted =
        |rows| Case { misalignment: 1, norm: true, residual: true, ..shape(rows, 136, 192) };
    check([shape(1, 70, 1), shape(3, 65, 101), shape(130, 129, 67), shifted(1), shifted(200)]);
}

#[test]
#[ignore = "needs a GPU"]
fn every_epilogue_matches_on_every_kernel() {
    let clamped = GatedActivation::Clamped { alpha: 1.702, limit: 1.5 };
    // The last two are wide enough for staged output, in tiles of 128 and of 256 tokens.
    let shapes = [
        shape(1, 203, 520),
        shape(7, 203, 520),
        shape(20, 203, 1024),
        shape(120, 8712, 72),
        shape(1000, 3336, 72),
    ];
    check(shapes.into_iter().flat_map(|case| {
        [
            Case { norm: true, bias: true, ..case },
            Case { residual: true, bias: true, ..case },
            Case { softcap: Some(1.5), ..case },
            Case { activation: Some(GatedActivation::Silu), norm: true, ..case },
            Case { activation: Some(GatedActivation::GeluTanh), bias: true, ..case },
            Case { activation: Some(clamped), bias: true, residual: true, ..case },
        ]
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn values_past_the_range_of_half_precision_survive() {
    for (gpu, rows) in gpus().flat_map(|gpu| [1, 40, 300].map(move |rows| (gpu.clone(), rows))) {
        let case = shape(rows, 96, 256);
        let mut operands = case.operands();
        operands.input.iter_mut().for_each(|value| *value *= 1_048_576.0);
        assert_close(
            &case.run::<bf16>(&gpu, &operands),
            &case.expected(&operands),
            96,
            BF16_ROUNDING,
            rows,
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_of_nan_spoils_no_other() {
    for (gpu, rows) in gpus().flat_map(|gpu| [8, 16].map(move |rows| (gpu.clone(), rows))) {
        let case =
            Case { norm: true, activation: Some(GatedActivation::Silu), ..shape(rows, 96, 256) };
        let mut operands = case.operands();
        let clean = case.run::<bf16>(&gpu, &operands);
        operands.input[5 * 256..].fill(f32::NAN);
        let padded = case.run::<bf16>(&gpu, &operands);
        assert_eq!(padded[..5 * 96], clean[..5 * 96]);
        assert!(padded[5 * 96..].iter().all(|value| value.is_nan()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_operands_are_named() {
    let gpu = gpus().next().unwrap();
    let case = shape(2, 16, 32);
    let weight = case.weight(&gpu, &case.operands());
    let compile = |layout, epilogue| Linear::compile(&gpu.compiler, layout, epilogue);
    let linear = compile(weight.layout(), Epilogue::new()).unwrap();
    let (input, mut output) = (gpu.input(&[1.0; 64]), gpu.output::<bf16>(32).buffer);
    let part = |len| input.view(..len).unwrap();

    assert_refused(linear.execute(&gpu.stream, &part(33), &weight, &mut output), "`input` has 33");
    assert_refused(
        linear.execute(&gpu.stream, &part(32), &weight, &mut output),
        "`output` has 32 elements, but needs 16",
    );
    assert_refused(
        linear.execute(&gpu.stream, &input, &weight, &mut part(32)),
        "`output` overlaps `input`",
    );
    let other = compile(WeightLayout::new(32, 16).unwrap(), Epilogue::new()).unwrap();
    assert_refused(
        other.execute(&gpu.stream, &input, &weight, &mut output),
        "is dense [16, 32], but must be dense [32, 16]",
    );
    assert_refused(
        compile(weight.layout().with_matrices(2).unwrap(), Epilogue::new()),
        "one matrix",
    );
    assert_refused(
        compile(weight.layout(), Epilogue::new().with_output_columns(1, 16)),
        "output columns",
    );
    assert_refused(compile(weight.layout(), Epilogue::new().with_softcap(0.0)), "softcap");
    assert_refused(WeightLayout::new(0, 4), "output features");
    linear.execute(&gpu.stream, &input, &weight, &mut output).unwrap();
}

/// The first shape is split among blocks for a few of `ROWS`, and the others for most. A cluster finishes the last.
const SPLIT_SHAPES: [(usize, usize); 3] = [(264, 1024), (520, 6152), (2312, 4096)];

#[test]
#[ignore = "needs a GPU"]
fn split_products_match_with_every_regular_epilogue() {
    let activation = Some(GatedActivation::Silu);
    let cases = [24, 100, 200].map(|rows| shape(rows, 1032, 2056));
    // A router's few tiles of features have several bands of tiles of tokens.
    let routers = [shape(2001, 56, 2056), shape(1100, 248, 2056)];
    check(cases.into_iter().chain(routers).flat_map(|case| {
        [Case { residual: true, bias: true, ..case }, Case { activation, bias: true, ..case }]
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn a_second_output_is_the_first_one_normed() {
    for (gpu, (features, columns)) in
        gpus().flat_map(|gpu| SPLIT_SHAPES.map(|sizes| (gpu.clone(), sizes)))
    {
        let (host_norm, case) =
            (HostNorm::new(7, features), Case { residual: true, ..shape(300, features, columns) });
        let (operands, norm) = (case.operands(), &host_norm.upload(&gpu));
        let weight = case.weight(&gpu, &operands);
        let linear = Linear::compile(&gpu.compiler, weight.layout(), case.epilogue()).unwrap();
        let scratch = &mut LinearScratch::new(&gpu.pool, &gpu.stream, case.rows, 0).unwrap();
        for rows in ROWS {
            let values = &gpu.input(&operands.input[..rows * columns]);
            let (mut output, mut normed) =
                (gpu.guarded(&operands.old[..rows * features]), gpu.output(rows * features));
            let (input, second) = (
                LinearInput::new(values, scratch),
                NormedOutput { norm, values: &mut normed.buffer },
            );
            linear
                .execute_then_norm(&gpu.stream, input, &weight, &mut output.buffer, second)
                .unwrap();
            assert_close(
                &gpu.read(&normed),
                &host_norm.apply(&gpu.read(&output)),
                features,
                BF16_ROUNDING,
                rows,
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn deterministic_rows_are_the_same_bits_in_any_batch() {
    let plain = Case { norm: true, bias: true, ..shape(2000, 2056, 1088) };
    // Sums of these are cut into parts, and those of the others are not.
    let cut = Case { features: 1032, columns: 2048, ..plain };
    let gated = |case| Case {
        activation: Some(GatedActivation::Silu),
        encoding: Some(Encoding::NvFp4),
        ..case
    };
    let cases = [plain, cut].map(|case| [Case { residual: true, ..case }, gated(case)]);
    check_determinism(cases.concat());
}

/// The last rows of each case, which must have a norm, give the same bits alone.
pub fn check_determinism(cases: Vec<Case>) {
    for (gpu, &case) in gpus().flat_map(|gpu| cases.iter().map(move |case| (gpu.clone(), case))) {
        let operands = case.operands();
        let (weight, norm) = (case.weight(&gpu, &operands), operands.norm.upload(&gpu));
        let linear = Linear::compile(&gpu.compiler, weight.layout(), case.epilogue()).unwrap();
        let scratch = LinearScratch::new(&gpu.pool, &gpu.stream, case.rows, case.columns).unwrap();
        let scratch = &mut scratch.with_deterministic(true);
        let mut last_rows = |rows: usize| {
            let values = &gpu.input(&operands.input[(case.rows - rows) * case.columns..]);
            let mut output =
                gpu.guarded::<bf16>(&operands.old[(case.rows - rows) * case.features..]);
            let input = LinearInput::new(values, scratch).with_norm(Some(&norm));
            linear.execute_with(&gpu.stream, input, &weight, &mut output.buffer).unwrap();
            gpu.read(&output)
        };
        let all = last_rows(case.rows);
        let expected = Case { input_scale: case.input_scale.filter(|_| gpu.is_tuned()), ..case }
            .expected(&operands);
        assert_close(&all, &expected, case.features, 3.0 * BF16_ROUNDING, case);
        for rows in ROWS {
            assert!(all.ends_with(&last_rows(rows)), "{rows} rows of {case:?}");
        }
    }
}

use mircuda_ops::AffineOffset::{Bias, Curve, ZeroPoint};
use mircuda_ops::{Encoding, ExpertsSpec, MxFp8Gathered, MxFp8GatheredOperands, MxFp8GatheredSpec};

use crate::experts_case::Layer;
use crate::linear_case::{Case, shape};
use crate::quantized_host::affine;
use crate::support::{BF16_ROUNDING, assert_close, assert_refused, gpus};

pub fn check(layers: impl IntoIterator<Item = Layer>) {
    let gpus: Vec<_> = gpus().collect();
    for host in layers.into_iter().map(Layer::on_host) {
        gpus.iter().for_each(|gpu| host.upload(gpu).check());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_encoding_matches_for_one_token_and_for_many() {
    let fp8 = Encoding::Fp8 { group_size: None };
    let quantized =
        [affine(4, 64, Bias), affine(3, 32, ZeroPoint), Encoding::NvFp4, Encoding::MxFp4, fp8];
    let encodings = quantized.into_iter().map(Some).chain([None]);
    check(encodings.flat_map(|encoding| {
        [1, 30].map(|tokens| Layer { encoding, ..Layer::new(tokens, 3, 5, 96, 160) })
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn nested_banks_match_for_one_token_and_for_many() {
    let encodings = Encoding::NESTED.into_iter().chain([affine(4, 32, Curve)]).map(Some);
    check(encodings.flat_map(|encoding| {
        [1, 30].map(|tokens| Layer { encoding, ..Layer::new(tokens, 2, 3, 512, 768) })
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn every_size_of_group_matches() {
    check(
        [2, 3, 40, 100, 250, 1100]
            .map(|tokens| Layer::new(tokens, 2, if tokens < 4 { 8 } else { 5 }, 64, 72)),
    );
}

/// One launch sorts up to 1,024 assignments among up to 512 experts. The other way reads 8,192 at a time.
#[test]
#[ignore = "needs a GPU"]
fn sorts_match_on_both_sides_of_their_limits() {
    let shapes = [(128, 8, 40), (205, 5, 40), (9, 3, 512), (9, 3, 513), (1100, 8, 33)];
    check(
        shapes.map(|(tokens, selections, experts)| Layer::new(tokens, selections, experts, 64, 32)),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn awkward_widths_match() {
    let widths =
        [(704, Some(Encoding::NvFp4)), (2880, Some(Encoding::MxFp4)), (704, None), (43, None)];
    check(widths.into_iter().flat_map(|(width, encoding)| {
        [1, 5].map(|tokens| Layer { encoding, ..Layer::new(tokens, 4, 3, 64, width) })
    }));
}

/// One token's rows take several panels, and a sorted row has more than a chunk for each thread.
#[test]
#[ignore = "needs a GPU"]
fn long_rows_match() {
    check([Layer::new(1, 31, 32, 32, 2880), Layer::new(9, 2, 4, 4104, 32)]);
}

#[test]
#[ignore = "needs a GPU"]
fn every_token_may_take_the_same_expert() {
    check([2, 300].map(|tokens| Layer { used: 1, ..Layer::new(tokens, 1, 16, 64, 64) }));
}

#[test]
#[ignore = "needs a GPU"]
fn each_expert_may_have_its_own_column_order() {
    check([1, 20].map(|tokens| Layer {
        reorders: true,
        encoding: Some(affine(4, 32, ZeroPoint)),
        ..Layer::new(tokens, 2, 4, 64, 96)
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn an_expert_out_of_range_is_a_fault_and_the_stream_goes_on() {
    for gpu in gpus() {
        for host in [1, 9].map(|tokens| Layer::new(tokens, 2, 4, 64, 64).on_host()) {
            let (mut layer, mut selected) = (host.upload(&gpu), host.selected.clone());
            selected[1] = 4_000_000;
            assert_refused(layer.mlp(&selected), "expert 4000000");
            assert_refused(layer.mlp(&selected.repeat(2)), "selections is 4");
            layer.check();
        }
    }
    assert_refused(ExpertsSpec::new(1, 33, 64, 8), "at most 32");
    assert_refused(ExpertsSpec::new(1, 2, 1025, 8), "at most 1024");
}

#[test]
#[ignore = "needs a GPU"]
fn gathered_mxfp8_reads_the_selected_matrices_in_place() {
    let (matrices, features, selected) = (4, 21, [3, 0, 1, 1, 2, 3]);
    let case =
        Case { encoding: Some(Encoding::MxFp8), bias: true, ..shape(3, matrices * features, 1056) };
    let operands = case.operands();
    let (host, all) = (operands.quantized.as_ref().unwrap(), case.expected(&operands));
    let part = |(a, &matrix): (usize, &u32)| {
        &all[(a / 2 * matrices + matrix as usize) * features..][..features]
    };
    let expected: Vec<f32> = selected.iter().enumerate().flat_map(part).copied().collect();
    let spec = MxFp8GatheredSpec::new_routed(3, 2, matrices, 1056, features).unwrap();
    for gpu in gpus() {
        for gathered in [
            MxFp8Gathered::compile(&gpu.compiler, spec),
            MxFp8Gathered::compile_warps(&gpu.compiler, spec, 4),
        ] {
            let (gathered, mut output) = (gathered.unwrap(), gpu.output(expected.len()));
            let mut execute = |selected: &[u32]| {
                let mut operands = MxFp8GatheredOperands {
                    input: &gpu.input(&operands.input),
                    weight: &gpu.upload(&host.packed(0..matrices * features)),
                    scales: &gpu.upload(&host.scale_codes),
                    bias: Some(&gpu.input(&operands.bias)),
                    selected: &gpu.upload(selected),
                    output: &mut output.buffer,
                };
                gathered.execute(&gpu.stream, &mut operands)
            };
            assert_refused(execute(&selected[1..]), "`selected` has 5 elements, but needs 6");
            execute(&[0, 0, 4, 0, 0, 0]).unwrap();
            assert_refused(gpu.stream.synchronize(), "expert 4");
            execute(&selected).unwrap();
            assert_close(&gpu.read(&output), &expected, features, BF16_ROUNDING, spec);
        }
        assert_refused(MxFp8Gathered::compile_warps(&gpu.compiler, spec, 6), "4 or 8");
    }
    assert_refused(MxFp8GatheredSpec::new_routed(1, 1, 1, 32, 1 << 25), "at most 16777216");
    assert_refused(MxFp8GatheredSpec::new_routed(1, 0, 4, 32, 8), "is 0");
    assert_refused(MxFp8GatheredSpec::new_routed(1, 1, usize::MAX, 32, 8), "matrices");
}

use mircuda::{bf16, f16};
use mircuda_ops::AffineOffset::{Bias, Curve, Symmetric, ZeroPoint};
use mircuda_ops::{
    Embedding, EmbeddingOperands, Encoding, Epilogue, GatedActivation, Linear, MxFp8Matmul,
    MxFp8Operands, MxFp8Spec, Weight, WeightBuilder, WeightLayout,
};

use crate::linear_case::{Case, check, shape};
use crate::quantized_host::{HostMatrix, affine};
use crate::support::{BF16_ROUNDING, Gpu, assert_close, assert_refused, gpus, random};

/// Every width of code, kind of offset and size of group, for rows of `columns`.
fn encodings(columns: usize) -> [Encoding; 19] {
    [
        affine(2, 32, Bias),
        affine(2, 32, ZeroPoint),
        affine(4, 128, ZeroPoint),
        affine(4, 256, Symmetric),
        affine(3, 128, ZeroPoint),
        affine(4, 32, Symmetric),
        affine(4, 128, Bias),
        affine(4, 64, ZeroPoint),
        affine(5, 64, Bias),
        affine(6, 256, Symmetric),
        affine(8, columns, ZeroPoint),
        affine(8, 32, Bias),
        affine(8, 32, Symmetric),
        affine(4, 32, Curve),
        Encoding::NvFp4,
        Encoding::MxFp4,
        Encoding::MxFp8,
        Encoding::Fp8 { group_size: None },
        Encoding::Fp8 { group_size: Some(128) },
    ]
}

fn in_every_encoding(case: Case) -> [Case; 19] {
    encodings(case.columns).map(|encoding| Case { encoding: Some(encoding), ..case })
}

fn builder(gpu: &Gpu, host: &HostMatrix) -> WeightBuilder {
    let layout = WeightLayout::new(host.row_scales.len(), host.columns)
        .unwrap()
        .with_encoding(host.encoding)
        .unwrap();
    WeightBuilder::new(&gpu.compiler, &gpu.pool, &gpu.stream, layout).unwrap()
}

fn upload(gpu: &Gpu, host: &HostMatrix) -> Weight {
    let mut builder = builder(gpu, host);
    host.write(&mut builder, 0, 0..host.row_scales.len()).unwrap();
    builder.finish().unwrap()
}

pub fn embed_all(gpu: &Gpu, table: &Weight) -> Vec<f32> {
    let tokens = &gpu.upload(&(0..table.layout().output_features() as u32).collect::<Vec<_>>());
    let mut output = gpu.output(tokens.len() * table.layout().input_features());
    let mut operands = EmbeddingOperands {
        tokens,
        sampled: None,
        record: None,
        table,
        scale: 1.0,
        output: &mut output.buffer,
    };
    Embedding::compile(&gpu.compiler).unwrap().execute(&gpu.stream, &mut operands).unwrap();
    gpu.read(&output)
}

#[test]
#[ignore = "needs a GPU"]
fn products_match_on_every_kernel() {
    let shapes = [
        shape(1, 200, 2240),
        shape(3, 200, 7392),
        shape(8, 75, 576),
        shape(9, 1, 192),
        shape(32, 140, 1056),
        shape(24, 264, 2240),
        shape(50, 40, 96),
        shape(130, 40, 192),
    ];
    check(shapes.into_iter().flat_map(in_every_encoding));
}

#[test]
#[ignore = "needs a GPU"]
fn nested_products_match_on_every_kernel() {
    let shapes = [
        // Streaming: several rounds of tiles, one run, and rows that take several panels.
        shape(1, 4500, 512),
        shape(1, 200, 2304),
        shape(3, 75, 256),
        shape(4, 140, 14336),
        shape(8, 75, 8448),
        // Tiles that are split, also within a run.
        shape(12, 1100, 768),
        shape(24, 840, 2304),
        shape(130, 140, 1280),
        // Whole tiles.
        shape(520, 5640, 512),
    ];
    let encodings = Encoding::NESTED.into_iter().chain([affine(4, 32, Curve)]).map(Some);
    check(encodings.flat_map(|encoding| shapes.map(|case| Case { encoding, ..case })));
}

#[test]
#[ignore = "needs a GPU"]
fn nested_products_take_norms_epilogues_and_column_orders() {
    let plain = Encoding::NESTED.into_iter().flat_map(|encoding| {
        [1, 150].map(|rows| Case { encoding: Some(encoding), ..shape(rows, 139, 512) })
    });
    check(plain.flat_map(|case| {
        [
            Case { norm: true, bias: true, activation: Some(GatedActivation::Silu), ..case },
            Case { reorders: true, residual: true, ..case },
        ]
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn wide_weights_match() {
    let cases = [shape(2, 2736, 576), shape(1, 4500, 192), shape(520, 5640, 64)];
    let encodings = [affine(4, 64, Bias), Encoding::NvFp4].map(Some);
    check(cases.into_iter().flat_map(|case| encodings.map(|encoding| Case { encoding, ..case })));
}

#[test]
#[ignore = "needs a GPU"]
fn norms_epilogues_and_column_orders_match() {
    let (activation, encodings) =
        (Some(GatedActivation::Silu), [affine(3, 32, ZeroPoint), Encoding::NvFp4].map(Some));
    let plain = [1, 20, 150]
        .into_iter()
        .flat_map(|rows| encodings.map(|encoding| Case { encoding, ..shape(rows, 43, 160) }));
    check(plain.flat_map(|case| {
        [
            Case { norm: true, bias: true, activation, ..case },
            Case { residual: true, softcap: Some(2.0), misalignment: 1, ..case },
            Case { reorders: true, ..case },
            Case { reorders: true, norm: true, ..case },
        ]
    }));
    check([Case { encoding: Some(affine(5, 101, Bias)), ..shape(3, 70, 101) }]);
}

#[test]
#[ignore = "needs a GPU"]
fn embeddings_match() {
    for gpu in gpus() {
        for encoding in encodings(608) {
            let host = HostMatrix::random(encoding, 37, 608);
            assert_close(
                &embed_all(&gpu, &upload(&gpu, &host)),
                &host.values(),
                608,
                BF16_ROUNDING,
                encoding,
            );
        }
    }
}

/// Holds each unpacked weight to the host's, but for its own rounding and this share of one more.
fn assert_rounded_once(host: &HostMatrix, share: f32) {
    let values = host.values();
    for gpu in gpus() {
        let actual = embed_all(&gpu, &upload(&gpu, host));
        for (index, (actual, expected)) in actual.into_iter().zip(&values).enumerate() {
            assert!(
                (actual - expected).abs() <= expected.abs() * BF16_ROUNDING * (1.0 + share),
                "{} at {:?}, with code {}: {actual} is not {expected}",
                host.encoding,
                [index / host.columns, index % host.columns],
                host.codes[index],
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_nested_weight_is_rounded_once() {
    for encoding in Encoding::NESTED.into_iter().chain([affine(4, 32, Curve)]) {
        assert_rounded_once(&HostMatrix::random(encoding, 37, 768), 0.0);
    }
}

/// A scale that was rounded to BF16 would nearly double the error.
#[test]
#[ignore = "needs a GPU"]
fn eight_bit_weights_keep_their_f16_scales() {
    for offset in [Symmetric, ZeroPoint] {
        let mut host = HostMatrix::random(affine(8, 32, offset), 128, 256);
        // Every mantissa, with either sign and exponents from the subnormal one up.
        for (index, scale) in (0..).zip(&mut host.scales) {
            *scale = f16::from_bits((index % 3 % 2) << 15 | (index % 19) << 10 | index).to_f32();
        }
        assert_rounded_once(&host, 1.0 / 32.0);
    }
}

/// Row `s` has scale code `s` in every group, and every value code in turn.
fn every_code(encoding: Encoding) -> HostMatrix {
    let mut host = HostMatrix::random(encoding, 256, 256);
    let is_nan = |code: usize, is_e4m3: bool| is_e4m3 && code & 0x7f == 0x7f;
    for (index, code) in host.codes.iter_mut().enumerate() {
        *code = if is_nan(index, encoding.device_bits() == 8) {
            0
        } else {
            (index % (1 << encoding.device_bits())) as u8
        };
    }
    let groups = host.scale_codes.len() / 256;
    for (index, code) in host.scale_codes.iter_mut().enumerate() {
        *code = if is_nan(index / groups, encoding == Encoding::NvFp4) {
            0
        } else {
            (index / groups) as u8
        };
    }
    host.row_scales.fill(1.0);
    host
}

#[test]
#[ignore = "needs a GPU"]
fn every_code_times_every_scale_is_exact() {
    for gpu in gpus() {
        for encoding in
            [Encoding::NvFp4, Encoding::MxFp4, Encoding::MxFp8, Encoding::Fp8 { group_size: None }]
        {
            let host = every_code(encoding);
            for (index, (actual, expected)) in
                embed_all(&gpu, &upload(&gpu, &host)).into_iter().zip(host.values()).enumerate()
            {
                let expected = bf16::from_f32(expected).to_f32();
                assert!(
                    actual == expected || (actual.is_nan() && expected.is_nan()),
                    "{encoding:?} {index}: {actual} is not {expected}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn products_of_different_encodings_share_an_output() {
    let (up, gate) = (
        HostMatrix::random(Encoding::MxFp4, 24, 64),
        HostMatrix::random(affine(6, 32, Bias), 24, 64),
    );
    let window = Epilogue::new().with_output_columns(8, 40);
    for (gpu, rows) in gpus().flat_map(|gpu| [1, 200].map(move |rows| (gpu.clone(), rows))) {
        let (input, mut output) =
            (random(1, rows * 64, 1.0), gpu.guarded::<bf16>(&vec![0.0; rows * 40]));
        for (host, epilogue) in
            [(&up, window), (&gate, window.with_activation(GatedActivation::Silu))]
        {
            let weight = upload(&gpu, host);
            let linear = Linear::compile(&gpu.compiler, weight.layout(), epilogue).unwrap();
            linear.execute(&gpu.stream, &gpu.input(&input), &weight, &mut output.buffer).unwrap();
        }
        let case = Case { activation: Some(GatedActivation::Silu), ..shape(rows, 24, 64) };
        let mut operands = case.operands();
        operands.weight = [gate.values(), up.values()].concat();
        let expected: Vec<f32> = case
            .expected(&operands)
            .chunks(24)
            .flat_map(|row| [&[0.0; 8], row, &[0.0; 8]].concat())
            .collect();
        assert_close(&gpu.read(&output), &expected, 80, 3.0 * BF16_ROUNDING, rows);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn row_major_mxfp8_is_read_in_place() {
    for gpu in gpus() {
        for case in [shape(1, 70, 2080), shape(7, 1, 96), shape(130, 140, 160)] {
            let case = Case { encoding: Some(Encoding::MxFp8), bias: true, ..case };
            let operands = case.operands();
            let (mut host, expected) =
                (operands.quantized.clone().unwrap(), case.expected(&operands));
            let spec = MxFp8Spec::new(130, case.columns, case.features).unwrap();
            let (matmul, mut output) =
                (MxFp8Matmul::compile(&gpu.compiler, spec).unwrap(), gpu.output(expected.len()));
            let mut execute = |host: &HostMatrix, scales: &[u8]| {
                let mut operands = MxFp8Operands {
                    input: &gpu.input(&operands.input),
                    weight: &gpu.upload(&host.packed(0..case.features)),
                    scales: &gpu.upload(scales),
                    bias: Some(&gpu.input(&operands.bias)),
                    output: &mut output.buffer,
                };
                matmul.execute(&gpu.stream, &mut operands).map(|()| gpu.read(&output))
            };
            assert_close(
                &execute(&host, &host.scale_codes).unwrap(),
                &expected,
                case.features,
                BF16_ROUNDING,
                case,
            );
            assert_refused(execute(&host, &host.scale_codes[1..]), "`scales` has");

            host.codes[5] = 0xff;
            let spoiled = execute(&host, &host.scale_codes).unwrap();
            assert!(
                spoiled
                    .iter()
                    .enumerate()
                    .all(|(index, value)| value.is_nan() == (index % case.features == 0))
            );
        }
    }
    assert_refused(MxFp8Spec::new(1, 48, 8), "multiple of 32");
    assert_refused(MxFp8Spec::new(0, 32, 8), "tokens is 0");
}

#[test]
#[ignore = "needs a GPU"]
fn bad_quantized_rows_are_named() {
    let gpu = gpus().next().unwrap();
    let write = |encoding, spoil: fn(&mut HostMatrix)| {
        let mut host = HostMatrix::random(encoding, 4, 256);
        let mut builder = builder(&gpu, &host);
        spoil(&mut host);
        host.write(&mut builder, 0, 0..4)
    };
    assert_refused(write(Encoding::MxFp8, |host| host.codes[9] = 0x7f), "NaN");
    assert_refused(write(Encoding::NvFp4, |host| host.scale_codes[2] = 0xff), "NaN");
    assert_refused(
        write(affine(4, 32, ZeroPoint), |host| host.offsets[1] = 16.0),
        "zero point is 16",
    );
    assert_refused(
        write(Encoding::NvFp4, |host| host.encoding = Encoding::MxFp4),
        "`scale_codes` has 32 elements, but needs 64",
    );
    let [two_bits, .., six_bits] = Encoding::NESTED;
    assert_refused(write(two_bits, |host| host.scale_codes[3] = 16), "factor is 16");
    assert_refused(write(two_bits, |host| host.offsets[3] = 0.1), "an F16 number");
    assert_refused(write(six_bits, |host| host.scales[1] = -2048.0), "scale is -2048");

    let layout = WeightLayout::new(4, 192).unwrap();
    assert_refused(layout.with_encoding(affine(7, 64, Bias)), "code is 7");
    assert_refused(layout.with_encoding(affine(4, 48, Bias)), "group size is 48");
    assert_refused(layout.with_encoding(affine(5, 64, Curve)), "4 on a curve");
    assert_refused(layout.with_encoding(six_bits), "a multiple of 256");
    assert_refused(layout.with_encoding(Encoding::Nested { bits: 6, offset: Bias }), "NESTED");
    assert_refused(
        builder(&gpu, &HostMatrix::random(Encoding::MxFp4, 1, 32)).set_column_order(&[0; 32]),
        "permutation",
    );
}

use mircuda::bf16;
use mircuda_ops::{
    Epilogue, GatedActivation, Linear, LinearOutput, NormedInput, Weight, WeightBuilder,
    WeightLayout,
};
use rayon::prelude::*;

use crate::support::{
    BF16_ROUNDING, Float, Gpu, HostNorm, assert_close, assert_refused, gpus, random,
};

/// Reaches the streaming kernel, and every token tile of the warpgroup kernel.
const ROWS: [usize; 9] = [1, 2, 5, 8, 9, 31, 64, 100, 300];

#[derive(Clone, Copy, Debug, Default)]
struct Case {
    rows: usize,
    features: usize,
    columns: usize,
    norm: bool,
    bias: bool,
    activation: Option<GatedActivation>,
    softcap: Option<f32>,
    residual: bool,
    misalignment: usize,
}

/// A case's operands. Gate rows come before up rows.
struct Operands {
    input: Vec<f32>,
    norm: HostNorm,
    weight: Vec<f32>,
    bias: Vec<f32>,
    old: Vec<f32>,
}

fn shape(rows: usize, features: usize, columns: usize) -> Case {
    Case { rows, features, columns, ..Case::default() }
}

fn activate(activation: GatedActivation, gate: f32, up: f32) -> f32 {
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    match activation {
        GatedActivation::Silu => gate * sigmoid(gate) * up,
        GatedActivation::GeluTanh => {
            0.5 * gate * (1.0 + (0.797_884_6 * (gate + 0.044715 * gate.powi(3))).tanh()) * up
        }
        GatedActivation::Clamped { alpha, limit } => {
            let gate = gate.min(limit);
            gate * sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1.0)
        }
        _ => unreachable!("no case uses another"),
    }
}

impl Case {
    fn operands(&self) -> Operands {
        let weight_rows = self.features * (1 + usize::from(self.activation.is_some()));
        Operands {
            input: random(1, self.rows * self.columns, if self.norm { 5.0 } else { 1.0 }),
            norm: HostNorm::new(2, self.columns),
            weight: random(3, weight_rows * self.columns, (self.columns as f32).powf(-0.5)),
            bias: random(4, weight_rows, if self.bias { 0.5 } else { 0.0 }),
            old: random(5, self.rows * self.features, 1.0),
        }
    }

    fn expected(&self, Operands { input, norm, weight, bias, old }: &Operands) -> Vec<f32> {
        let input = if self.norm { norm.apply(input) } else { input.clone() };
        let element = |index: usize| {
            let (row, feature) = (
                &input[index / self.features * self.columns..][..self.columns],
                index % self.features,
            );
            let product = |feature: usize| {
                row.iter().zip(&weight[feature * self.columns..]).map(|(x, w)| x * w).sum::<f32>()
                    + bias[feature]
            };
            let mut value = product(feature);
            if let Some(activation) = self.activation {
                value = activate(activation, value, product(self.features + feature));
            }
            value = self.softcap.map_or(value, |cap| cap * (value / cap).tanh());
            if self.residual { value + old[index] } else { value }
        };
        (0..old.len()).into_par_iter().map(element).collect()
    }

    fn weight(&self, gpu: &Gpu, operands: &Operands) -> Weight {
        let layout =
            if self.activation.is_some() { WeightLayout::gated } else { WeightLayout::new };
        let layout = layout(self.features, self.columns).unwrap();
        let mut builder =
            WeightBuilder::new(&gpu.compiler, &gpu.pool, &gpu.stream, layout).unwrap();
        // Parts of this size end inside a block of gate rows, and one spans gate and up rows.
        let part_rows = operands.bias.len() / 3 + 1;
        for (part, rows) in operands.weight.chunks(part_rows * self.columns).enumerate() {
            builder.write_rows(part * part_rows, &gpu.input(rows)).unwrap();
        }
        if self.bias {
            builder.write_bias(0, &gpu.input(&operands.bias)).unwrap();
        }
        builder.finish().unwrap()
    }

    fn epilogue(&self) -> Epilogue {
        let epilogue = self.activation.into_iter().fold(Epilogue::new(), Epilogue::with_activation);
        let epilogue = self.softcap.into_iter().fold(epilogue, Epilogue::with_softcap);
        if self.residual { epilogue.with_residual() } else { epilogue }
    }

    fn run<Out: Float + LinearOutput>(&self, gpu: &Gpu, operands: &Operands) -> Vec<f32> {
        let weight = self.weight(gpu, operands);
        let linear = Linear::compile(&gpu.compiler, weight.layout(), self.epilogue()).unwrap();
        let values = &gpu.guarded_at(&operands.input, self.misalignment).buffer;
        let old =
            if self.residual { operands.old.clone() } else { vec![f32::NAN; operands.old.len()] };
        let mut output = gpu.guarded_at::<Out>(&old, self.misalignment);
        if self.norm {
            let (norm, scratch) =
                (&operands.norm.upload(gpu), &mut gpu.output(values.len()).buffer);
            linear
                .execute_normed(
                    &gpu.stream,
                    NormedInput { values, norm, scratch },
                    &weight,
                    &mut output.buffer,
                )
                .unwrap();
        } else {
            linear.execute(&gpu.stream, values, &weight, &mut output.buffer).unwrap();
        }
        gpu.read(&output)
    }
}

fn check(cases: impl IntoIterator<Item = Case>) {
    let gpus: Vec<_> = gpus().collect();
    for case in cases {
        let operands = case.operands();
        let expected = case.expected(&operands);
        // A normed input is rounded once more. Sums in another order differ by far less.
        let input_error = if case.norm { BF16_ROUNDING } else { 1e-4 };
        for (path, gpu) in gpus.iter().enumerate() {
            let (narrow, wide) =
                (case.run::<bf16>(gpu, &operands), case.run::<f32>(gpu, &operands));
            assert_close(
                &narrow,
                &expected,
                case.features,
                input_error + BF16_ROUNDING,
                (path, "bf16", case),
            );
            assert_close(&wide, &expected, case.features, input_error, (path, "f32", case));
        }
    }
}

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
        "is [16, 32], but must be [32, 16]",
    );
    assert_refused(
        compile(weight.layout(), Epilogue::new().with_activation(GatedActivation::Silu)),
        "gated",
    );
    assert_refused(compile(weight.layout(), Epilogue::new().with_softcap(0.0)), "softcap");
    assert_refused(WeightLayout::new(0, 4), "output features");
    linear.execute(&gpu.stream, &input, &weight, &mut output).unwrap();
}

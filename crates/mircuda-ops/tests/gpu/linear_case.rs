//! Runs one linear layer on the GPU and on the host.

use mircuda::bf16;
use mircuda_ops::{
    Encoding, Epilogue, GatedActivation, InputScale, Linear, LinearInput, LinearOutput,
    LinearScratch, Weight, WeightBuilder, WeightLayout,
};
use rayon::prelude::*;

use crate::quantized_host::{HostMatrix, round_to_fp8};
use crate::support::{BF16_ROUNDING, Float, Gpu, HostNorm, assert_close, gpus, random};

#[derive(Clone, Copy, Debug, Default)]
pub struct Case {
    pub rows: usize,
    pub features: usize,
    pub columns: usize,
    pub encoding: Option<Encoding>,
    pub is_compact: bool,
    /// A case with one needs rows enough for the tuned path to round them.
    pub input_scale: Option<InputScale>,
    /// Whether the weight's columns are in an order of their own.
    pub reorders: bool,
    pub norm: bool,
    pub bias: bool,
    pub activation: Option<GatedActivation>,
    pub softcap: Option<f32>,
    pub residual: bool,
    pub misalignment: usize,
}

/// A case's operands. Gate rows come before up rows.
pub struct Operands {
    pub input: Vec<f32>,
    pub norm: HostNorm,
    pub weight: Vec<f32>,
    pub quantized: Option<HostMatrix>,
    pub bias: Vec<f32>,
    pub old: Vec<f32>,
}

pub fn shape(rows: usize, features: usize, columns: usize) -> Case {
    Case { rows, features, columns, ..Case::default() }
}

pub fn activate(activation: GatedActivation, gate: f32, up: f32) -> f32 {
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
    }
}

impl Case {
    pub fn operands(&self) -> Operands {
        let weight_rows = self.features * (1 + usize::from(self.activation.is_some()));
        let quantized =
            self.encoding.map(|encoding| HostMatrix::random(encoding, weight_rows, self.columns));
        let dense = || random(3, weight_rows * self.columns, (self.columns as f32).powf(-0.5));
        Operands {
            input: random(1, self.rows * self.columns, if self.norm { 5.0 } else { 1.0 }),
            norm: HostNorm::new(2, self.columns),
            weight: quantized.as_ref().map_or_else(dense, HostMatrix::values),
            quantized,
            bias: random(4, weight_rows, if self.bias { 0.5 } else { 0.0 }),
            old: random(5, self.rows * self.features, 1.0),
        }
    }

    pub fn expected(&self, Operands { input, norm, weight, bias, old, .. }: &Operands) -> Vec<f32> {
        let input = if self.norm { norm.apply(input) } else { input.clone() };
        let order = self.column_order();
        let input: Vec<f32> = input
            .chunks(self.columns)
            .map(|row| Vec::from_iter(order.iter().map(|&feature| row[feature as usize])))
            .flat_map(|row| round_to_fp8(&row, self.input_scale))
            .collect();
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

    pub fn weight(&self, gpu: &Gpu, operands: &Operands) -> Weight {
        let layout =
            if self.activation.is_some() { WeightLayout::gated } else { WeightLayout::new };
        let layout = layout(self.features, self.columns).unwrap();
        let layout = layout.with_encoding(self.encoding.unwrap_or(Encoding::Dense)).unwrap();
        let mut builder =
            WeightBuilder::new(&gpu.compiler, &gpu.pool, &gpu.stream, layout).unwrap();
        // Parts of this size end inside a block of gate rows, and one spans gate and up rows.
        let part_rows = operands.bias.len() / 3 + 1;
        for (part, rows) in operands.weight.chunks(part_rows * self.columns).enumerate() {
            let first = part * part_rows;
            match &operands.quantized {
                Some(host) => host
                    .write(&mut builder, first, first..first + rows.len() / self.columns)
                    .unwrap(),
                None => builder.write_rows(first, &gpu.input(rows)).unwrap(),
            }
        }
        if self.reorders {
            builder.set_column_order(&self.column_order()).unwrap();
        }
        if self.bias {
            builder.write_bias(0, &gpu.input(&operands.bias)).unwrap();
        }
        self.finish(gpu, builder)
    }

    pub fn finish(&self, gpu: &Gpu, mut builder: WeightBuilder) -> Weight {
        self.input_scale.into_iter().for_each(|scale| builder.set_input_scale(scale).unwrap());
        let weight = builder.finish().unwrap();
        if self.is_compact { gpu.compact(weight) } else { weight }
    }

    fn column_order(&self) -> Vec<u32> {
        let mut order: Vec<u32> = (0..self.columns as u32).collect();
        if self.reorders {
            fastrand::Rng::with_seed(6).shuffle(&mut order);
        }
        order
    }

    pub fn epilogue(&self) -> Epilogue {
        let epilogue = self.activation.into_iter().fold(Epilogue::new(), Epilogue::with_activation);
        let epilogue = self.softcap.into_iter().fold(epilogue, Epilogue::with_softcap);
        if self.residual { epilogue.with_residual() } else { epilogue }
    }

    pub fn run<Out: Float + LinearOutput>(&self, gpu: &Gpu, operands: &Operands) -> Vec<f32> {
        let weight = self.weight(gpu, operands);
        let linear = Linear::compile(&gpu.compiler, weight.layout(), self.epilogue()).unwrap();
        let values = &gpu.guarded_at(&operands.input, self.misalignment).buffer;
        let old =
            if self.residual { operands.old.clone() } else { vec![f32::NAN; operands.old.len()] };
        let mut output = gpu.guarded_at::<Out>(&old, self.misalignment);
        let scratch =
            &mut LinearScratch::new(&gpu.pool, &gpu.stream, self.rows, self.columns).unwrap();
        let norm = operands.norm.upload(gpu);
        let input = LinearInput::new(values, scratch).with_norm(self.norm.then_some(&norm));
        linear.execute_with(&gpu.stream, input, &weight, &mut output.buffer).unwrap();
        gpu.read(&output)
    }
}

pub fn check(cases: impl IntoIterator<Item = Case>) {
    let gpus: Vec<_> = gpus().collect();
    for case in cases {
        let operands = case.operands();
        let expected = case.expected(&operands);
        let unrounded =
            case.input_scale.map(|_| Case { input_scale: None, ..case }.expected(&operands));
        // A normed input or an unpacked weight is rounded to BF16. The order of sums matters far less.
        let roundings = u8::from(case.norm) + u8::from(case.encoding.is_some());
        let input_error = (f32::from(roundings) * BF16_ROUNDING).max(1e-4);
        for (path, gpu) in gpus.iter().enumerate() {
            let expected = unrounded.as_ref().filter(|_| !gpu.is_tuned()).unwrap_or(&expected);
            let (narrow, wide) =
                (case.run::<bf16>(gpu, &operands), case.run::<f32>(gpu, &operands));
            assert_close(
                &narrow,
                expected,
                case.features,
                input_error + BF16_ROUNDING,
                (path, "bf16", case),
            );
            assert_close(&wide, expected, case.features, input_error, (path, "f32", case));
        }
    }
}

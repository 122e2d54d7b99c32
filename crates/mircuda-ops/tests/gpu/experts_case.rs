//! Runs the experts of one layer on the GPU and on the host.

use mircuda::bf16;
use mircuda_ops::{
    Encoding, Epilogue, ExpertBank, ExpertChoice, ExpertMlpOperands, Experts, ExpertsSpec,
    GatedActivation, InputScale, NormedOutput, Routing, WeightBuilder, WeightLayout,
};
use rayon::prelude::*;

use crate::linear_case::{Case, Operands, activate, shape};
use crate::quantized_host::round_to_fp8;
use crate::support::{BF16_ROUNDING, Gpu, Guarded, HostNorm, assert_close, random, rounded};

const ACTIVATION: GatedActivation = GatedActivation::Clamped { alpha: 1.702, limit: 2.0 };
const SCALE: f32 = 0.5;

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub tokens: usize,
    pub selections: usize,
    pub experts: usize,
    /// Only this many experts, the last ones, have weights and tokens.
    pub used: usize,
    pub hidden: usize,
    pub width: usize,
    pub encoding: Option<Encoding>,
    pub is_compact: bool,
    pub input_scale: Option<InputScale>,
    pub reorders: bool,
}

/// One projection of the used experts, stacked as one linear layer with a bias.
struct HostBank {
    case: Case,
    operands: Operands,
    rows: usize,
    orders: Vec<Vec<u32>>,
}

impl HostBank {
    fn new(layer: &Layer, rows: usize, columns: usize) -> Self {
        let &Layer { encoding, is_compact, input_scale, .. } = layer;
        let case = Case {
            encoding,
            is_compact,
            input_scale,
            bias: true,
            ..shape(0, layer.used * rows, columns)
        };
        let order = |expert| {
            let mut order: Vec<u32> = (0..columns as u32).collect();
            if layer.reorders && expert > 0 {
                fastrand::Rng::with_seed(expert as u64).shuffle(&mut order);
            }
            order
        };
        Self { case, operands: case.operands(), rows, orders: (0..layer.used).map(order).collect() }
    }

    fn multiply(&self, expert: usize, input: &[f32]) -> Vec<f32> {
        let input: Vec<f32> =
            self.orders[expert].iter().map(|&feature| input[feature as usize]).collect();
        let input = round_to_fp8(&input, self.case.input_scale);
        let dot = |row: usize| {
            input
                .iter()
                .zip(&self.operands.weight[row * input.len()..])
                .map(|(x, w)| x * w)
                .sum::<f32>()
        };
        (expert * self.rows..(expert + 1) * self.rows)
            .map(|row| dot(row) + self.operands.bias[row])
            .collect()
    }

    fn upload(&self, gpu: &Gpu, layer: &Layer, shape: WeightLayout) -> ExpertBank {
        let layout = shape
            .with_encoding(layer.encoding.unwrap_or(Encoding::Dense))
            .unwrap()
            .with_matrices(layer.experts)
            .unwrap();
        let mut builder =
            WeightBuilder::new(&gpu.compiler, &gpu.pool, &gpu.stream, layout).unwrap();
        for expert in 0..layer.used {
            let (rows, columns) = (expert * self.rows..(expert + 1) * self.rows, self.case.columns);
            builder.select_matrix(layer.experts - layer.used + expert).unwrap();
            builder.write_bias(0, &gpu.input(&self.operands.bias[rows.clone()])).unwrap();
            match &self.operands.quantized {
                Some(host) => host.write(&mut builder, 0, rows).unwrap(),
                None => builder
                    .write_rows(
                        0,
                        &gpu.input(&self.operands.weight[rows.start * columns..rows.end * columns]),
                    )
                    .unwrap(),
            }
            if layer.reorders && expert > 0 {
                builder.set_column_order(&self.orders[expert]).unwrap();
            }
        }
        ExpertBank::new(&gpu.compiler, self.case.finish(gpu, builder)).unwrap()
    }
}

/// A layer's weights, routing and input, with what each step should give.
pub struct HostLayer {
    layer: Layer,
    banks: [HostBank; 2],
    norm: HostNorm,
    input: Vec<f32>,
    pub selected: Vec<u32>,
    weights: Vec<f32>,
    normed: Vec<f32>,
    pairs: Vec<f32>,
    activated: Vec<f32>,
    /// The input plus the scaled sum.
    output: Vec<f32>,
}

impl Layer {
    pub fn new(
        tokens: usize,
        selections: usize,
        experts: usize,
        hidden: usize,
        width: usize,
    ) -> Self {
        Self {
            tokens,
            selections,
            experts,
            used: experts,
            hidden,
            width,
            encoding: None,
            is_compact: false,
            input_scale: None,
            reorders: false,
        }
    }

    pub fn on_host(self) -> HostLayer {
        let Self { tokens, selections, experts, used, hidden, width, .. } = self;
        let [gate_up, down] =
            [HostBank::new(&self, 2 * width, hidden), HostBank::new(&self, hidden, width)];
        let (norm, input, mut rng) = (
            HostNorm::new(1, hidden),
            random(2, tokens * hidden, 0.2),
            fastrand::Rng::with_seed(3),
        );
        let chosen: Vec<usize> = (0..tokens * selections).map(|_| rng.usize(..used)).collect();
        let weights: Vec<f32> = chosen.iter().map(|_| rng.f32()).collect();

        let normed: Vec<f32> = norm.apply(&input).into_iter().map(rounded).collect();
        let pairs = chosen.par_iter().enumerate().flat_map_iter(|(a, &expert)| {
            gate_up.multiply(expert, &normed[a / selections * hidden..])
        });
        let pairs: Vec<f32> = pairs.collect();
        let activated = pairs.chunks(2 * width).flat_map(|pair| {
            (0..width).map(|i| rounded(activate(ACTIVATION, pair[i], pair[width + i])))
        });
        let activated: Vec<f32> = activated.collect();
        let mut output = input.clone();
        output.par_chunks_mut(hidden).enumerate().for_each(|(token, sums)| {
            for a in token * selections..(token + 1) * selections {
                let values = down.multiply(chosen[a], &activated[a * width..]);
                sums.iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum += SCALE * weights[a] * value);
            }
        });
        let selected = chosen.iter().map(|expert| (experts - used + expert) as u32).collect();
        HostLayer {
            layer: self,
            banks: [gate_up, down],
            norm,
            input,
            selected,
            weights,
            normed,
            pairs,
            activated,
            output,
        }
    }
}

/// A host layer's banks and scratch on the device.
pub struct DeviceLayer<'a> {
    host: &'a HostLayer,
    gpu: &'a Gpu,
    gate_up: ExpertBank,
    down: ExpertBank,
    experts: Experts,
}

impl HostLayer {
    pub fn upload<'a>(&'a self, gpu: &'a Gpu) -> DeviceLayer<'a> {
        let Layer { tokens, selections, experts, hidden, width, .. } = self.layer;
        let spec = ExpertsSpec::new(tokens, selections, experts, hidden.max(2 * width)).unwrap();
        DeviceLayer {
            host: self,
            gpu,
            gate_up: self.banks[0].upload(
                gpu,
                &self.layer,
                WeightLayout::gated(width, hidden).unwrap(),
            ),
            down: self.banks[1].upload(gpu, &self.layer, WeightLayout::new(hidden, width).unwrap()),
            experts: Experts::prepare(&gpu.compiler, &gpu.pool, &gpu.stream, spec).unwrap(),
        }
    }
}

impl DeviceLayer<'_> {
    pub fn mlp(&mut self, selected: &[u32]) -> mircuda_ops::Result<Guarded<bf16>> {
        let (selected, weights) =
            (&self.gpu.upload(selected), &self.gpu.upload(&self.host.weights));
        self.mlp_with(ExpertChoice::Given(Routing { selected, weights }))
    }

    /// Runs the whole MLP in place, checks its normed output, and returns its buffer.
    pub fn mlp_with(&mut self, choice: ExpertChoice) -> mircuda_ops::Result<Guarded<bf16>> {
        let (host, gpu) = (self.host, self.gpu);
        let mut stream = gpu.guarded(&host.input);
        let (next_norm, mut normed) =
            (HostNorm::new(9, host.layer.hidden), gpu.output(host.input.len()));
        let mut operands = ExpertMlpOperands {
            normed: Some(NormedOutput { norm: &next_norm.upload(gpu), values: &mut normed.buffer }),
            input: &stream.buffer.view(..)?,
            norm: Some(&host.norm.upload(gpu)),
            choice,
            gate_up: &self.gate_up,
            activation: ACTIVATION,
            down: &self.down,
            epilogue: Epilogue::new().with_scale(SCALE).with_residual(),
            output: &mut stream.buffer,
        };
        self.experts.mlp(&gpu.stream, &mut operands)?;
        gpu.stream.synchronize()?;
        let expected = next_norm.apply(&gpu.read(&stream));
        assert_close(&gpu.read(&normed), &expected, host.layer.hidden, BF16_ROUNDING, "normed");
        Ok(stream)
    }

    /// Checks each step alone, and then the whole.
    pub fn check(&mut self) {
        let (host, gpu, Layer { hidden, width, .. }) = (self.host, self.gpu, self.host.layer);
        let (selected, weights) = (&gpu.upload(&host.selected), &gpu.upload(&host.weights));
        for (activation, expected) in [(None, &host.pairs), (Some(ACTIVATION), &host.activated)] {
            let mut output = gpu.output(expected.len());
            self.experts
                .project(
                    &gpu.stream,
                    &gpu.input(&host.normed),
                    selected,
                    &self.gate_up,
                    activation,
                    &mut output.buffer,
                )
                .unwrap();
            assert_close(
                &gpu.read(&output),
                expected,
                width,
                2.0 * BF16_ROUNDING,
                (activation, host.layer),
            );
        }

        let (mut output, epilogue) =
            (gpu.guarded(&host.input), Epilogue::new().with_scale(SCALE).with_residual());
        let (input, routing) = (gpu.input(&host.activated), Routing { selected, weights });
        self.experts
            .reduce(&gpu.stream, &input, routing, &self.down, epilogue, &mut output.buffer)
            .unwrap();
        assert_close(
            &gpu.read(&output),
            &host.output,
            hidden,
            2.0 * BF16_ROUNDING,
            ("reduce", host.layer),
        );

        if host.layer.input_scale.is_some() {
            return self.check_composition(routing);
        }
        // The input, both weights, the activations and the output are each rounded.
        let [first, second] = [(); 2].map(|()| gpu.read(&self.mlp(&host.selected).unwrap()));
        assert_close(&first, &host.output, hidden, 3.0 * BF16_ROUNDING, ("mlp", host.layer));
        assert!(first == second, "the sum should have a fixed order");
    }

    /// Where inputs are rounded to FP8, one bit of a row's largest activation changes the codes of all. So the
    /// whole is held to the bits of its two steps, and not to the host.
    fn check_composition(&mut self, routing: Routing) {
        let (host, gpu, Self { experts, gate_up, down, .. }) = (self.host, self.gpu, self);
        let (input, mut activated) =
            (&gpu.input(&host.normed), gpu.output(host.activated.len()).buffer);
        let [mut steps, mut whole] = [(); 2].map(|()| gpu.output(host.input.len()));
        experts
            .project(
                &gpu.stream,
                input,
                routing.selected,
                gate_up,
                Some(ACTIVATION),
                &mut activated,
            )
            .unwrap();
        experts
            .reduce(&gpu.stream, &activated, routing, down, Epilogue::new(), &mut steps.buffer)
            .unwrap();
        let mut operands = ExpertMlpOperands {
            normed: None,
            input,
            norm: None,
            choice: ExpertChoice::Given(routing),
            gate_up,
            activation: ACTIVATION,
            down,
            epilogue: Epilogue::new(),
            output: &mut whole.buffer,
        };
        experts.mlp(&gpu.stream, &mut operands).unwrap();
        assert!(gpu.read(&whole) == gpu.read(&steps), "{:?}", host.layer);
    }
}

use std::sync::Arc;

use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Epilogue, ExpertBank, Experts, ExpertsSpec, GatedActivation, Routing, WeightLayout,
};

use super::affine_weight::{HostAffine, expect_bank};
use super::{AffineQuantizedConfig, AffineQuantizedTensors, AffineQuantizedWeight};
use crate::{CudaBackend, Result};

/// The gate and up matrices of every expert, fused and repacked. Clones share them.
#[derive(Clone, Debug)]
pub struct SelectedAffinePairWeights {
    name: String,
    bank: Arc<ExpertBank>,
}

impl SelectedAffinePairWeights {
    /// Repacks two stacks of one shape and format. The tensors may be dropped afterwards.
    pub fn new(
        backend: &CudaBackend,
        gate: AffineQuantizedTensors,
        up: AffineQuantizedTensors,
        input_features: usize,
    ) -> Result<Self> {
        let (gate_rows, up_rows) = (
            HostAffine::read(backend, gate, input_features)?,
            HostAffine::read(backend, up, input_features)?,
        );
        if (up_rows.config, up_rows.matrices) != (gate_rows.config, gate_rows.matrices) {
            return Err(up
                .weight
                .mismatch(format!("shaped and grouped like `{}`", gate.weight.name())));
        }
        let mut builder =
            backend.weight_builder(gated(gate_rows.config)?.with_matrices(gate_rows.matrices)?)?;
        gate_rows.write(&mut builder, 0)?;
        up_rows.write(&mut builder, gate_rows.config.output_features())?;
        let name = format!("{} + {}", gate.weight.name(), up.weight.name());
        Ok(Self { name, bank: Arc::new(ExpertBank::new(backend.compiler(), builder.finish()?)?) })
    }

    /// The bank, for the general operations.
    pub fn bank(&self) -> &ExpertBank {
        &self.bank
    }
}

fn gated(config: AffineQuantizedConfig) -> Result<WeightLayout> {
    Ok(WeightLayout::gated(config.output_features(), config.input_features())?
        .with_encoding(config.0.encoding())?)
}

/// What the three operations share: scratch, and the bank that they were prepared for.
#[derive(Debug)]
struct Selected {
    stream: Stream,
    experts: Experts,
    layout: WeightLayout,
}

impl Selected {
    fn new(
        backend: &CudaBackend,
        tokens: usize,
        matrix: WeightLayout,
        expert_count: usize,
        selected_count: usize,
    ) -> Result<Self> {
        let width = matrix
            .input_features()
            .max(matrix.output_features() * (1 + usize::from(matrix.is_gated())));
        let spec = ExpertsSpec::new(tokens, selected_count, expert_count, width)?;
        Ok(Self {
            stream: backend.stream().clone(),
            experts: Experts::prepare(backend.compiler(), backend.pool(), backend.stream(), spec)?,
            layout: matrix.with_matrices(expert_count)?,
        })
    }

    fn project(
        &mut self,
        input: &DeviceBuffer<bf16>,
        weights: &SelectedAffinePairWeights,
        selected: &DeviceBuffer<u32>,
        activation: Option<GatedActivation>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let bank = expect_bank(&weights.name, &weights.bank, self.layout)?;
        Ok(self.experts.project(&self.stream, input, selected, bank, activation, output)?)
    }
}

/// The gate and up projections of one token's experts, in one launch.
#[derive(Debug)]
pub struct SelectedAffinePairBf16Linear(Selected);

impl SelectedAffinePairBf16Linear {
    /// Enqueues the products. `output` is `[selected_count, 2, output_features]`: for each expert of
    /// `selected`, its gate values and then its up values.
    pub fn execute(
        &mut self,
        input: &DeviceBuffer<bf16>,
        weights: &SelectedAffinePairWeights,
        selected: &DeviceBuffer<u32>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.0.project(input, weights, selected, None, output)
    }
}

/// The gate and up projections of each token's experts, with their activation.
#[derive(Debug)]
pub struct SelectedAffineGatedBf16Linear(Selected, GatedActivation);

impl SelectedAffineGatedBf16Linear {
    /// Enqueues the products. `selected` is `[tokens, selected_count]`, and `output` has a row for each.
    pub fn execute(
        &mut self,
        input: &DeviceBuffer<bf16>,
        weights: &SelectedAffinePairWeights,
        selected: &DeviceBuffer<u32>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.0.project(input, weights, selected, Some(self.1), output)
    }
}

/// The down projections of each token's experts, summed with their routing weights.
#[derive(Debug)]
pub struct SelectedAffineReduceBf16Linear(Selected);

impl SelectedAffineReduceBf16Linear {
    /// Enqueues the products. `input` has a row for each assignment, and `output` one for each token.
    pub fn execute(
        &mut self,
        input: &DeviceBuffer<bf16>,
        weight: &AffineQuantizedWeight,
        routing: Routing,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let Selected { stream, experts, layout } = &mut self.0;
        Ok(experts.reduce(
            stream,
            input,
            routing,
            weight.expect_bank(*layout)?,
            Epilogue::new(),
            output,
        )?)
    }
}

impl CudaBackend {
    /// Prepares the gate and up projections of one token. `config` describes one of them.
    pub fn prepare_selected_affine_pair_bf16_linear(
        &self,
        config: AffineQuantizedConfig,
        expert_count: usize,
        selected_count: usize,
    ) -> Result<SelectedAffinePairBf16Linear> {
        Selected::new(self, 1, gated(config)?, expert_count, selected_count)
            .map(SelectedAffinePairBf16Linear)
    }

    /// Prepares the gate and up projections of one token, with their activation.
    pub fn prepare_selected_affine_gated_bf16_linear(
        &self,
        config: AffineQuantizedConfig,
        expert_count: usize,
        selected_count: usize,
        activation: GatedActivation,
    ) -> Result<SelectedAffineGatedBf16Linear> {
        self.prepare_batched_selected_affine_gated_bf16_linear(
            1,
            config,
            expert_count,
            selected_count,
            activation,
        )
    }

    /// Prepares the down projections of one token, with their weighted sum.
    pub fn prepare_selected_affine_reduce_bf16_linear(
        &self,
        config: AffineQuantizedConfig,
        expert_count: usize,
        selected_count: usize,
    ) -> Result<SelectedAffineReduceBf16Linear> {
        self.prepare_batched_selected_affine_reduce_bf16_linear(
            1,
            config,
            expert_count,
            selected_count,
        )
    }

    /// Prepares the gate and up projections of up to `tokens` tokens, with their activation.
    pub fn prepare_batched_selected_affine_gated_bf16_linear(
        &self,
        tokens: usize,
        config: AffineQuantizedConfig,
        expert_count: usize,
        selected_count: usize,
        activation: GatedActivation,
    ) -> Result<SelectedAffineGatedBf16Linear> {
        let selected = Selected::new(self, tokens, gated(config)?, expert_count, selected_count)?;
        Ok(SelectedAffineGatedBf16Linear(selected, activation))
    }

    /// Prepares the down projections of up to `tokens` tokens, with their weighted sum.
    pub fn prepare_batched_selected_affine_reduce_bf16_linear(
        &self,
        tokens: usize,
        config: AffineQuantizedConfig,
        expert_count: usize,
        selected_count: usize,
    ) -> Result<SelectedAffineReduceBf16Linear> {
        Selected::new(self, tokens, config.0, expert_count, selected_count)
            .map(SelectedAffineReduceBf16Linear)
    }
}

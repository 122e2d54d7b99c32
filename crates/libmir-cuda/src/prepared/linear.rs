use std::marker::PhantomData;
use std::sync::PoisonError;

use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Epilogue, Linear, LinearInput, LinearOutput, Weight, WeightLayout};

use super::Capacity;
use crate::scratch::SharedScratch;
use crate::{CudaBackend, CudaTensor, Result};

/// The part of generation that an operation serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExecutionPhase {
    /// One token for each sequence.
    Decode,
    /// Many tokens of a prompt.
    Prefill,
}

/// Which of a model's projections a product is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DenseRole {
    /// Queries, keys or values, alone or fused.
    AttentionInput,
    /// From the heads back to the residual stream.
    AttentionOutput,
    /// The gate or up projection, alone or fused.
    FeedForwardInput,
    /// The down projection.
    FeedForwardOutput,
    /// The scores of experts.
    Router,
    /// The logits.
    OutputHead,
}

/// Describes a projection. Its kernel follows from its shape and from the rows of each call; the
/// phase and the role name it in traces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DensePlanRequest {
    /// When it runs.
    pub phase: ExecutionPhase,
    /// What it computes.
    pub role: DenseRole,
    /// The most rows of a call.
    pub tokens: usize,
    /// The width of a row of input.
    pub input_features: usize,
    /// The width of a row of output.
    pub output_features: usize,
}

/// `output = input * transpose(weight)`, for BF16 input and weights, summed in `f32`.
#[derive(Clone, Debug)]
pub struct DenseLinear<Out> {
    stream: Stream,
    linear: Linear,
    scratch: SharedScratch,
    capacity: Capacity,
    output: PhantomData<Out>,
}

/// A linear layer with BF16 output.
pub type Bf16Linear = DenseLinear<bf16>;
/// A linear layer whose output stays `f32`.
pub type Bf16Fp32Linear = DenseLinear<f32>;
/// A linear layer for one row.
pub type Bf16VectorLinear = DenseLinear<bf16>;
/// A linear layer prepared from a [`DensePlanRequest`].
pub type Bf16Projection = DenseLinear<bf16>;

impl<Out: LinearOutput> DenseLinear<Out> {
    pub(super) fn new(backend: &CudaBackend, tokens: usize, layout: WeightLayout) -> Result<Self> {
        Ok(Self {
            stream: backend.stream().clone(),
            scratch: backend.scratches().for_rows(backend.pool(), backend.stream(), tokens)?,
            linear: Linear::compile(backend.compiler(), layout, Epilogue::new())?,
            capacity: Capacity::new("the linear layer", tokens, layout.input_features())?,
            output: PhantomData,
        })
    }

    /// Enqueues the product with `weight` `[output_features, input_features]`.
    pub fn execute(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &CudaTensor,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        self.execute_weight(input, weight.expect_weight(self.linear.layout())?, output)
    }

    pub(super) fn execute_weight(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &Weight,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        self.capacity.check(input.len() / self.linear.layout().input_features())?;
        let scratch = &mut self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let input = LinearInput::new(input, scratch);
        Ok(self.linear.execute_with(&self.stream, input, weight, output)?)
    }
}

impl CudaBackend {
    /// Prepares a linear layer for up to `tokens` rows.
    pub fn prepare_bf16_linear(
        &self,
        tokens: usize,
        input_features: usize,
        output_features: usize,
    ) -> Result<Bf16Linear> {
        DenseLinear::new(self, tokens, WeightLayout::new(output_features, input_features)?)
    }

    /// Prepares a linear layer with `f32` output, for up to `tokens` rows.
    pub fn prepare_bf16_fp32_linear(
        &self,
        tokens: usize,
        input_features: usize,
        output_features: usize,
    ) -> Result<Bf16Fp32Linear> {
        DenseLinear::new(self, tokens, WeightLayout::new(output_features, input_features)?)
    }

    /// Prepares a linear layer for one row.
    pub fn prepare_bf16_vector_linear(
        &self,
        input_features: usize,
        output_features: usize,
    ) -> Result<Bf16VectorLinear> {
        self.prepare_bf16_linear(1, input_features, output_features)
    }

    /// Prepares the projection that `request` describes.
    pub fn prepare_bf16_projection(&self, request: DensePlanRequest) -> Result<Bf16Projection> {
        tracing::debug!(?request, "preparing a projection");
        self.prepare_bf16_linear(request.tokens, request.input_features, request.output_features)
    }
}

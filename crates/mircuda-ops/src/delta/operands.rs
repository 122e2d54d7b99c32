use mircuda::{DeviceBuffer, bf16};

use super::pages::StatePages;
use crate::{Batch, NormWeight};

/// What a gated delta layer has learned, beside its projections.
#[derive(Debug)]
pub struct DeltaWeights {
    /// `[channels, 4]`: the convolution, whose last tap weighs the token itself. Pad a shorter one with
    /// zeros in front.
    pub taps: DeviceBuffer<f32>,
    /// For each value head, the logarithm of the rate at which its state decays.
    pub log_rates: DeviceBuffer<f32>,
    /// For each value head, what is added to a token's step.
    pub step_biases: DeviceBuffer<f32>,
    /// Normalizes each head's output.
    pub norm: NormWeight,
}

/// The operands of [`DeltaRule::execute`](super::DeltaRule::execute).
#[derive(Debug)]
pub struct DeltaOperands<'a> {
    /// Each row's queries, keys and values, a gate for each value, and then a strength and a step for
    /// each value head.
    pub projections: &'a DeviceBuffer<bf16>,
    /// The layer's own.
    pub weights: &'a DeltaWeights,
    /// Holds each sequence's state, and receives its next. A sequence's first step starts from zero.
    pub states: &'a mut StatePages,
    /// The sequences, with the [pages of their states](crate::BatchReach::of_states).
    pub batch: &'a Batch,
    /// `[rows, value_heads, value_size]`.
    pub output: &'a mut DeviceBuffer<bf16>,
    /// Receives the inputs of each [tail](crate::Tail) with drafts, whose rows leave the state as it is until they
    /// are [accepted](super::DeltaRule::accept). A row has the
    /// [kept width](super::DeltaRule::kept_width).
    pub kept: Option<&'a mut DeviceBuffer<bf16>>,
}

/// The operands of [`DeltaRule::accept`](super::DeltaRule::accept): those of the step, and its verdict.
#[derive(Debug)]
pub struct DeltaAcceptOperands<'a> {
    /// What the step kept.
    pub kept: &'a DeviceBuffer<bf16>,
    /// Each sequence's number of accepted drafts.
    pub accepted: &'a DeviceBuffer<u32>,
    /// The layer's own.
    pub weights: &'a DeltaWeights,
    /// Receives the states after them.
    pub states: &'a mut StatePages,
    /// The sequences.
    pub batch: &'a Batch,
}

//! What the operations of [`Experts`](super::Experts) take.

use mircuda::{DeviceBuffer, bf16};

use super::{ExpertBank, RouterOperands};
use crate::{Epilogue, GatedActivation, NormWeight, NormedOutput};

/// A step's choice of experts. Assignment `a` belongs to token `a / selections`.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    /// The expert of each assignment, `[tokens, selections]`.
    pub selected: &'a DeviceBuffer<u32>,
    /// The weight of each assignment.
    pub weights: &'a DeviceBuffer<f32>,
}

/// Where [`Experts::mlp`](super::Experts::mlp) gets each token's experts.
#[derive(Debug)]
#[non_exhaustive]
pub enum ExpertChoice<'a> {
    /// They have been chosen.
    Given(Routing<'a>),
    /// It chooses them as a [`Router`](super::Router) does. For a few tokens that saves a launch.
    FromLogits(RouterOperands<'a>),
}

impl ExpertChoice<'_> {
    pub(super) fn routing(&self) -> Routing<'_> {
        match self {
            Self::Given(routing) => *routing,
            Self::FromLogits(router) => {
                Routing { selected: router.selected, weights: router.weights }
            }
        }
    }
}

/// The operands of [`Experts::mlp`](super::Experts::mlp).
#[derive(Debug)]
pub struct ExpertMlpOperands<'a> {
    /// `[tokens, input_features]`.
    pub input: &'a DeviceBuffer<bf16>,
    /// An RMS norm of the input.
    pub norm: Option<&'a NormWeight>,
    /// Each token's experts.
    pub choice: ExpertChoice<'a>,
    /// A gated bank.
    pub gate_up: &'a ExpertBank,
    /// Joins its halves.
    pub activation: GatedActivation,
    /// The down projections.
    pub down: &'a ExpertBank,
    /// The scale and residual of the weighted sum.
    pub epilogue: Epilogue,
    /// `[tokens, output_features]`. It may be the input, which is read before it is written.
    pub output: &'a mut DeviceBuffer<bf16>,
    /// The output once more, normed. It may be the input too.
    pub normed: Option<NormedOutput<'a>>,
}

//! The capacity of [`Experts`](super::Experts), and what its operations take.

use mircuda::{DeviceBuffer, bf16};

use super::{ExpertBank, RouterOperands, sorted};
use crate::{Epilogue, GatedActivation, NormWeight, NormedOutput, Result, check};

pub(super) const MAX_SELECTIONS: usize = 32;
const MAX_EXPERTS: usize = 1024;
/// Keeps the tiles and the slices of a token's experts within what their kernels can divide.
pub(super) const MAX_WIDTH: usize = 1 << 24;

pub(super) fn check_routing(tokens: usize, selections: usize, experts: usize) -> Result<()> {
    check::at_most("the number of selections", selections, MAX_SELECTIONS)?;
    check::at_most("the number of experts", experts, MAX_EXPERTS)?;
    check::count("the number of experts", experts)?;
    check::count("tokens times selections", tokens.saturating_mul(selections)).map(drop)
}

/// The checked capacity of [`Experts`](super::Experts).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertsSpec {
    pub(super) tokens: u32,
    pub(super) selections: u32,
    pub(super) experts: u32,
    pub(super) width: u32,
}

impl ExpertsSpec {
    /// Up to `tokens` tokens with up to 32 `selections` each, among up to 1,024 `experts`. No row of
    /// input or output is wider than `width`.
    pub fn new(tokens: usize, selections: usize, experts: usize, width: usize) -> Result<Self> {
        check_routing(tokens, selections, experts)?;
        check::at_most("the width of an expert", width, MAX_WIDTH)?;
        let width = check::count("the width of an expert", width)?;
        Ok(Self {
            tokens: tokens as u32,
            selections: selections as u32,
            experts: experts as u32,
            width,
        })
    }

    /// The device memory that [`Experts::prepare`](super::Experts::prepare) allocates.
    pub fn scratch_bytes(&self) -> usize {
        sorted::scratch_bytes(*self)
    }

    pub(super) fn assignments(&self) -> u32 {
        self.tokens * self.selections
    }
}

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
    /// Likewise, but a few tokens start to read their experts while the previous kernel still runs.
    /// Another [`Linear`](crate::Linear) must follow the one that writes the logits, on the same
    /// stream. Nothing can check that, so it serves only `libmir-cuda`'s sessions.
    #[doc(hidden)]
    FromEarlierLogits(RouterOperands<'a>),
}

impl ExpertChoice<'_> {
    pub(super) fn routing(&self) -> Routing<'_> {
        match self {
            Self::Given(routing) => *routing,
            Self::FromLogits(router) | Self::FromEarlierLogits(router) => {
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

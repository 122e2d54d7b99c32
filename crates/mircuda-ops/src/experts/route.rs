use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, cuda_export};

use super::Weighting;
use super::spec::check_routing;
use crate::check::{self, Operand};
use crate::{Result, embedded, params};

cuda_export!(RouteKernel = "route"(params: params::RouteParams));

/// How logits become experts and weights.
#[derive(Debug)]
#[non_exhaustive]
pub struct RouterSettings {
    /// The experts that each token takes, up to 32.
    pub selections: usize,
    /// The softmax that weighs them.
    pub weighting: Weighting,
    /// For each expert, a factor on its weight.
    pub expert_scales: Option<DeviceBuffer<f32>>,
}

impl RouterSettings {
    /// No factors for the experts.
    pub fn new(selections: usize, weighting: Weighting) -> Self {
        Self { selections, weighting, expert_scales: None }
    }
}

/// The operands of [`Router::execute`].
#[derive(Debug)]
pub struct RouterOperands<'a> {
    /// `[tokens, experts]`, for up to 1,024 experts.
    pub logits: &'a DeviceBuffer<f32>,
    /// The number of selections, and their weighting.
    pub settings: &'a RouterSettings,
    /// `[tokens, selections]`, best first.
    pub selected: &'a mut DeviceBuffer<u32>,
    /// `[tokens, selections]`.
    pub weights: &'a mut DeviceBuffer<f32>,
}

impl RouterOperands<'_> {
    /// Returns their parameters, and the number of tokens.
    pub(super) fn check(&mut self, stream: &Stream) -> Result<(params::RouteParams, u32)> {
        let RouterOperands { logits, settings, selected, weights } = self;
        let selections = check::count("the number of selections", settings.selections)?;
        let (source, tokens) =
            (Operand("logits", logits), Operand("selected", selected).rows(selections)?);
        let experts = source.rows(tokens)?;
        check_routing(tokens as usize, settings.selections, experts as usize)?;
        check::at_most("the number of selections", settings.selections, experts as usize)?;
        Operand("selected", selected).is_apart_from(&source)?;
        Operand("weights", weights).has_shape(tokens, selections)?.is_apart_from(&source)?;
        if let Some(scales) = &settings.expert_scales {
            Operand("expert_scales", scales).has_shape(1, experts)?;
        }
        let params = params::RouteParams {
            logits: stream.pointer(logits)?,
            expert_scales: params::early(stream, settings.expert_scales.as_ref())?,
            selected: stream.pointer_mut(selected)?,
            weights: stream.pointer_mut(weights)?,
            experts,
            selections,
            is_among_all: (settings.weighting == Weighting::AmongAll).into(),
        };
        Ok((params, tokens))
    }
}

/// Selects each token's experts on the device.
///
/// Ties go to the lowest id and NaN comes last, so the experts are always valid and distinct.
#[derive(Clone, Debug)]
pub struct Router {
    kernel: TypedKernel<RouteKernel>,
}

impl Router {
    /// Loads the kernel, which serves every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: embedded::load_dependent(compiler, &embedded::ROUTE, "route")? })
    }

    /// Enqueues the selection.
    pub fn execute(&self, stream: &Stream, operands: &mut RouterOperands) -> Result<()> {
        let (params, tokens) = operands.check(stream)?;
        // SAFETY: they were just checked.
        unsafe { self.launch(stream, params, tokens) }
    }

    /// # Safety
    ///
    /// `params` and `tokens` must come from [`RouterOperands::check`].
    pub(super) unsafe fn launch(
        &self,
        stream: &Stream,
        params: params::RouteParams,
        tokens: u32,
    ) -> Result<()> {
        let config = embedded::blocks(tokens, params.experts.next_multiple_of(32), 0);
        // SAFETY: a block touches one token's rows, and gives each expert a place of its own.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

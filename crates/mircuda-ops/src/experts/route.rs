use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, cuda_export};

use mircuda_types::{ExpertGroups, Weighting};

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
    /// What their weights add up over.
    pub weighting: Weighting,
    /// Takes the place of the softmax.
    pub sigmoid: Option<SigmoidRanking>,
    /// Multiplies the weight of each.
    pub scale: f32,
    /// For each expert, a factor on its weight.
    pub expert_scales: Option<DeviceBuffer<f32>>,
    /// One more expert, which every token takes. It is the last of the bank, and each token's last
    /// assignment. No scale applies to it, and the selections must leave out some other expert.
    pub shared: Option<SharedExpert>,
}

/// Weighs each expert by the sigmoid of its logit, and ranks them by that plus a bias.
#[derive(Debug)]
pub struct SigmoidRanking {
    /// One for each expert.
    pub biases: DeviceBuffer<f32>,
    /// Limits the choice.
    pub groups: ExpertGroups,
}

/// The weight of a [shared](RouterSettings::shared) expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedExpert {
    /// It is 1.
    Plain,
    /// It is the sigmoid of one more logit, the last of its row.
    Gated,
}

impl RouterSettings {
    /// A softmax, with no factors and no shared expert.
    pub fn new(selections: usize, weighting: Weighting) -> Self {
        Self { selections, weighting, sigmoid: None, scale: 1.0, expert_scales: None, shared: None }
    }

    /// The experts of one token, with any shared one.
    pub fn assignments(&self) -> usize {
        self.selections.saturating_add(self.shared.is_some().into())
    }

    /// The size of a group among so many `experts`, and the number that are kept.
    fn groups(&self, experts: u32) -> Result<[u32; 2]> {
        let Some(SigmoidRanking { biases, groups }) = &self.sigmoid else {
            return Ok([experts, 1]);
        };
        Operand("biases", biases).has_shape(1, experts)?;
        check::require(
            groups.suit(experts as usize, self.selections),
            "the choice of groups",
            format_args!("{} of {}", groups.kept, groups.count),
            format_args!("one of equal groups of {experts} experts, with room for the selections"),
        )?;
        Ok([experts / groups.count as u32, groups.kept as u32])
    }
}

/// The operands of [`Router::execute`].
#[derive(Debug)]
pub struct RouterOperands<'a> {
    /// `[tokens, experts]`, for up to 1,024 experts.
    pub logits: &'a DeviceBuffer<f32>,
    /// The number of selections, and their weighting.
    pub settings: &'a RouterSettings,
    /// `[tokens, settings.assignments()]`, best first.
    pub selected: &'a mut DeviceBuffer<u32>,
    /// A weight for each of those.
    pub weights: &'a mut DeviceBuffer<f32>,
}

impl RouterOperands<'_> {
    /// Returns their parameters, and the number of tokens.
    pub(super) fn check(&mut self, stream: &Stream) -> Result<(params::RouteParams, u32)> {
        let RouterOperands { logits, settings, selected, weights } = self;
        let selections = check::count("the number of selections", settings.selections)?;
        let (source, assignments) = (Operand("logits", logits), settings.assignments());
        let tokens = Operand("selected", selected).rows(assignments as u32)?;
        let experts =
            source.rows(tokens)? - u32::from(settings.shared == Some(SharedExpert::Gated));
        check_routing(tokens as usize, assignments, experts as usize)?;
        check::at_most("the number of selections", assignments, experts as usize)?;
        Operand("selected", selected).is_apart_from(&source)?;
        Operand("weights", weights)
            .has_shape(tokens, assignments as u32)?
            .is_apart_from(&source)?;
        if let Some(scales) = &settings.expert_scales {
            Operand("expert_scales", scales).has_shape(1, experts)?;
        }
        let [group_size, kept_groups] = settings.groups(experts)?;
        let params = params::RouteParams {
            logits: stream.pointer(logits)?,
            biases: params::early(stream, settings.sigmoid.as_ref().map(|it| &it.biases))?,
            expert_scales: params::early(stream, settings.expert_scales.as_ref())?,
            selected: stream.pointer_mut(selected)?,
            weights: stream.pointer_mut(weights)?,
            experts,
            selections,
            is_among_all: (settings.weighting == Weighting::AmongAll).into(),
            group_size,
            kept_groups,
            scale: settings.scale,
            shared: match settings.shared {
                None => params::SHARED_NONE,
                Some(SharedExpert::Plain) => params::SHARED_PLAIN,
                Some(SharedExpert::Gated) => params::SHARED_GATED,
            },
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

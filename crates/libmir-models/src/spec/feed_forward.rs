//! The feed-forward branch: one MLP, or experts behind a router.

use std::ops::Range;

pub use mircuda_types::{ExpertGroups, GatedActivation as Activation, Weighting};

use super::{NormSpec, ProjectionSpec, VectorSpec};

/// The feed-forward branch of a layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a model has one for each layer")]
pub enum FeedForwardSpec {
    /// Every token passes through the same MLP.
    Dense(MlpSpec),
    /// Each token passes through a few of many MLPs.
    Routed(RoutedSpec),
}

/// A gated MLP: `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MlpSpec {
    /// Feeds the activation.
    pub gate: ProjectionSpec,
    /// Multiplies the activation's result.
    pub up: ProjectionSpec,
    /// Maps the product back to the residual stream.
    pub down: ProjectionSpec,
    /// Joins the outputs of `gate` and `up`.
    pub activation: Activation,
}

/// A mixture of experts: the weighted sum of the experts that the router selects for a token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoutedSpec {
    /// Selects and weighs the experts.
    pub router: RouterSpec,
    /// At least one, all with the same shapes and activation. Without `beside`, their input is the
    /// output of the layer's `feed_forward_norm`.
    pub experts: Vec<MlpSpec>,
    /// An MLP through which every token also passes.
    pub beside: Option<DenseBesideSpec>,
    /// The same, with the experts' input and no norms of its own. A layer has at most one of the two.
    pub shared: Option<SharedExpertSpec>,
    pub(crate) first_expert: usize,
}

/// An expert that every token takes, whose output is added to the others' sum.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedExpertSpec {
    /// It may be wider than the others.
    pub mlp: MlpSpec,
    /// Gives one feature, whose sigmoid is the expert's weight. Without it, that is 1.
    pub gate: Option<ProjectionSpec>,
}

/// Selects the experts with the highest logits. Ties go to the lowest id, and NaN comes last.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RouterSpec {
    /// Gives a logit for each expert.
    pub projection: ProjectionSpec,
    /// Makes the router's input from the residual stream. Without it, the router sees the experts'
    /// input.
    pub norm: Option<NormSpec>,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// How many experts each token passes through.
    pub selected: usize,
    /// How logits become weights.
    pub weighting: Weighting,
    /// Takes the place of the softmax.
    pub sigmoid: Option<SigmoidSpec>,
    /// Multiplies every weight.
    pub weight_scale: f32,
    /// For each expert, a factor on its weight.
    pub expert_scales: Option<VectorSpec>,
}

/// Weighs each expert by the sigmoid of its logit, and ranks them by that plus a bias.
#[derive(Clone, Debug, PartialEq)]
pub struct SigmoidSpec {
    /// One for each expert.
    pub biases: VectorSpec,
    /// Limits the choice.
    pub groups: ExpertGroups,
}

impl RoutedSpec {
    /// Experts with no MLP beside them.
    pub fn new(router: RouterSpec, experts: Vec<MlpSpec>) -> Self {
        Self { router, experts, beside: None, shared: None, first_expert: 0 }
    }

    /// The router's ids of its `experts`. Any other expert is another rank's, and adds nothing here.
    pub fn expert_ids(&self) -> Range<usize> {
        self.first_expert..self.first_expert + self.experts.len()
    }
}

impl RouterSpec {
    /// A softmax over the experts' input, with no scales. Set its fields for anything else.
    pub fn new(projection: ProjectionSpec, selected: usize, weighting: Weighting) -> Self {
        Self {
            projection,
            norm: None,
            logit_scale: 1.0,
            selected,
            weighting,
            sigmoid: None,
            weight_scale: 1.0,
            expert_scales: None,
        }
    }
}

/// An MLP beside the experts. For the residual stream `x`, the branch is
/// `mlp_output_norm(mlp(feed_forward_norm(x))) + experts_output_norm(experts(experts_norm(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct DenseBesideSpec {
    /// Every token passes through this.
    pub mlp: MlpSpec,
    /// Normalizes the output of `mlp`.
    pub mlp_output_norm: NormSpec,
    /// Makes the experts' input from the residual stream.
    pub experts_norm: NormSpec,
    /// Normalizes the experts' weighted sum.
    pub experts_output_norm: NormSpec,
}

impl FeedForwardSpec {
    /// The MLP through which every token passes, alone or beside experts.
    pub fn dense(&self) -> Option<&MlpSpec> {
        match self {
            Self::Dense(mlp) => Some(mlp),
            Self::Routed(routed) => {
                let shared = routed.shared.as_ref().map(|shared| &shared.mlp);
                routed.beside.as_ref().map(|beside| &beside.mlp).or(shared)
            }
        }
    }

    /// Whether its output is a term of a sum across ranks.
    pub fn is_partial(&self) -> bool {
        match self {
            Self::Dense(mlp) => mlp.down.is_partial(),
            Self::Routed(RoutedSpec { router, experts, .. }) => {
                experts.len() < router.projection.output_features()
                    || experts.iter().any(|expert| expert.down.is_partial())
            }
        }
    }

    /// The experts and their router, if the branch has them.
    pub fn routed(&self) -> Option<&RoutedSpec> {
        match self {
            Self::Dense(_) => None,
            Self::Routed(routed) => Some(routed),
        }
    }
}

impl MlpSpec {
    /// Takes gate, up and down.
    pub fn new([gate, up, down]: [ProjectionSpec; 3], activation: Activation) -> Self {
        Self { gate, up, down, activation }
    }

    /// Gate, up and down.
    pub fn projections(&self) -> [&ProjectionSpec; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// The same, but for an up that is part of the gate's weight.
    pub(super) fn distinct(&self) -> impl Iterator<Item = &ProjectionSpec> {
        let up = Some(&self.up).filter(|up| up.weight != self.gate.weight);
        [&self.gate].into_iter().chain(up).chain([&self.down])
    }
}

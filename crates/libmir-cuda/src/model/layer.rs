use mircuda_ops::{
    AttentionSettings, Epilogue, ExpertBank, GatedActivation, HeadTransform, NormWeight,
    RouterSettings,
};

use super::Projection;

/// A norm between a branch and the residual stream.
#[derive(Debug)]
pub(crate) struct OutputNorm {
    pub weight: NormWeight,
    /// Multiplies the stream once the branch has been added.
    pub residual_scale: f32,
}

/// What surrounds attention or an activation: a way out of the residual stream, and a way back.
#[derive(Debug)]
pub(crate) struct Branch {
    pub input_norm: NormWeight,
    /// Queries, keys and values as one product, or gate and up with their activation.
    pub input: Projection,
    /// Adds to the residual stream, unless `output_norm` comes between.
    pub output: Projection,
    pub output_norm: Option<OutputNorm>,
}

/// The way out of the residual stream: a norm, and the first projection that reads its result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entrance<'a> {
    pub norm: &'a NormWeight,
    pub projection: &'a Projection,
}

impl Branch {
    pub fn entrance(&self) -> Entrance<'_> {
        Entrance { norm: &self.input_norm, projection: &self.input }
    }
}

/// A mixture of experts.
#[derive(Debug)]
pub(crate) struct Routed {
    pub router_norm: Option<NormWeight>,
    pub router: Projection,
    pub settings: RouterSettings,
    /// Normalizes the experts' input, and the router's unless that has a norm of its own.
    pub input_norm: NormWeight,
    pub gate_up: ExpertBank,
    pub activation: GatedActivation,
    pub down: ExpertBank,
    /// Adds to the residual stream, unless a norm comes between.
    pub epilogue: Epilogue,
    pub merge: Merge,
}

/// How the experts' sum reaches the residual stream.
#[derive(Debug)]
pub(crate) enum Merge {
    Directly,
    Normed(OutputNorm),
    /// It and an MLP's output are each normed, and their sum passes through `norm`.
    Beside {
        mlp: Box<Branch>,
        mlp_norm: NormWeight,
        experts_norm: NormWeight,
        norm: OutputNorm,
    },
}

#[derive(Debug)]
pub(crate) enum FeedForward {
    Dense(Box<Branch>),
    Routed(Box<Routed>),
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention: Branch,
    pub transform: HeadTransform,
    pub settings: AttentionSettings,
    pub feed_forward: FeedForward,
}

impl Layer {
    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        let mlp = match &self.feed_forward {
            FeedForward::Dense(mlp) => Some(&**mlp),
            FeedForward::Routed(routed) => match &routed.merge {
                Merge::Beside { mlp, .. } => Some(&**mlp),
                _ => None,
            },
        };
        std::iter::once(&self.attention).chain(mlp)
    }

    /// That of the feed-forward branch, unless its parts norm the stream differently.
    pub fn feed_forward_entrance(&self) -> Option<Entrance<'_>> {
        match &self.feed_forward {
            FeedForward::Dense(mlp) => Some(mlp.entrance()),
            FeedForward::Routed(routed) => {
                let has_one =
                    routed.router_norm.is_none() && !matches!(routed.merge, Merge::Beside { .. });
                has_one.then_some(Entrance { norm: &routed.input_norm, projection: &routed.router })
            }
        }
    }

    pub fn routed(&self) -> Option<&Routed> {
        match &self.feed_forward {
            FeedForward::Dense(_) => None,
            FeedForward::Routed(routed) => Some(routed),
        }
    }
}

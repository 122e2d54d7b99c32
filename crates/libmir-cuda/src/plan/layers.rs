//! Decides which of a layer's steps share a kernel, and refuses what none can run.

use libmir_models::{AttentionSpec, Checkpoint, LayerSpec, MlpSpec, NormSpec, RoutedSpec};
use mircuda_ops::{Epilogue, ExpertsSpec, GatedActivation, KvLayout, Weighting};

use super::weights::{ProjectionPlan, WeightPlan};
use crate::error::{Error, Result};

/// The products of one layer.
pub(crate) struct LayerPlan<'a> {
    pub spec: &'a LayerSpec,
    pub attention: BranchPlan<'a>,
    /// Its dense MLP, alone or beside experts.
    pub mlp: Option<BranchPlan<'a>>,
    pub routed: Option<RoutedPlan<'a>>,
}

/// The projections before and after attention or an activation.
pub(crate) struct BranchPlan<'a> {
    pub input: ProjectionPlan<'a>,
    pub output: ProjectionPlan<'a>,
}

pub(crate) struct RoutedPlan<'a> {
    pub spec: &'a RoutedSpec,
    pub router: ProjectionPlan<'a>,
    pub weighting: Weighting,
    pub gate_up: WeightPlan<'a>,
    pub activation: GatedActivation,
    pub down: WeightPlan<'a>,
    pub epilogue: Epilogue,
}

impl<'a> LayerPlan<'a> {
    pub fn new(checkpoint: &'a Checkpoint, spec: &'a LayerSpec) -> Result<Self> {
        let AttentionSpec { query, key, value, output, kv_heads, head_size, shares, .. } =
            &spec.attention;
        KvLayout::new(1, 1, *kv_heads, *head_size, *head_size)
            .map_err(|cause| Error::Unsupported(format!("this attention: {cause}")))?;
        let heads = if shares.is_some() { &[query][..] } else { &[query, key, value] };
        let exit = exit_of(spec, spec.attention_output_norm.as_ref(), false)?;
        let attention = BranchPlan {
            input: ProjectionPlan::stacked(checkpoint, heads, Epilogue::new())?,
            output: ProjectionPlan::stacked(checkpoint, &[output], exit)?,
        };

        let (norm, feed_forward) = (spec.feed_forward_output_norm.as_ref(), &spec.feed_forward);
        let exit = exit_of(spec, norm, spec.residual_scale.is_some())?;
        let mlp = feed_forward.dense().map(|mlp| BranchPlan::mlp(checkpoint, mlp, exit));
        let routed = feed_forward.routed().map(|routed| RoutedPlan::new(checkpoint, routed, exit));
        match (mlp.transpose()?, routed.transpose()?) {
            (None, None) => Err(Error::Unsupported("this kind of feed-forward layer".into())),
            (Some(_), Some(_)) if norm.is_none() => {
                Err(Error::Unsupported("an MLP beside experts with no norm after them".into()))
            }
            (mlp, routed) => Ok(Self { spec, attention, mlp, routed }),
        }
    }

    pub fn branches(&self) -> impl Iterator<Item = &BranchPlan<'a>> {
        std::iter::once(&self.attention).chain(&self.mlp)
    }

    pub fn weights(&self) -> impl Iterator<Item = &WeightPlan<'a>> {
        let dense = self
            .branches()
            .flat_map(|branch| branch.input.weights().chain(branch.output.weights()));
        let routed = self.routed.iter();
        dense.chain(routed.flat_map(|it| it.router.weights().chain([&it.gate_up, &it.down])))
    }
}

impl<'a> BranchPlan<'a> {
    fn mlp(checkpoint: &'a Checkpoint, spec: &'a MlpSpec, exit: Epilogue) -> Result<Self> {
        Ok(Self {
            input: ProjectionPlan::gated(checkpoint, [&spec.gate, &spec.up], spec.activation)?,
            output: ProjectionPlan::stacked(checkpoint, &[&spec.down], exit)?,
        })
    }
}

impl<'a> RoutedPlan<'a> {
    fn new(checkpoint: &'a Checkpoint, spec: &'a RoutedSpec, epilogue: Epilogue) -> Result<Self> {
        let RoutedSpec { router, experts, .. } = spec;
        ExpertsSpec::new(1, router.selected, experts.len(), 1)
            .map_err(|cause| Error::Unsupported(format!("this router: {cause}")))?;
        let scaling = Epilogue::new().with_scale(router.logit_scale);
        Ok(Self {
            spec,
            router: ProjectionPlan::stacked(checkpoint, &[&router.projection], scaling)?,
            weighting: router.weighting,
            gate_up: WeightPlan::bank(checkpoint, experts.iter().map(|it| [&it.gate, &it.up]))?,
            activation: experts[0].activation,
            down: WeightPlan::bank(checkpoint, experts.iter().map(|expert| [&expert.down]))?,
            epilogue,
        })
    }
}

/// The epilogue of a branch's last product. It adds to the residual stream, unless a `norm` comes
/// between, whose kernel alone can scale that stream.
fn exit_of(spec: &LayerSpec, norm: Option<&NormSpec>, scales_residual: bool) -> Result<Epilogue> {
    match norm {
        Some(_) if spec.branch_scale == 1.0 => Ok(Epilogue::new()),
        None if !scales_residual => {
            Ok(Epilogue::new().with_scale(spec.branch_scale).with_residual())
        }
        _ => Err(Error::Unsupported("this combination of a layer's norms and scales".into())),
    }
}

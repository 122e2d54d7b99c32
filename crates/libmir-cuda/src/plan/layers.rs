//! Decides which of a layer's steps share a kernel, and refuses what none can run.

use libmir_models::{AttentionSpec, Checkpoint, LayerSpec, Mixer, MlpSpec, NormSpec, RoutedSpec};
use mircuda_ops::{DeltaRule, Epilogue, ExpertsSpec, GatedActivation, KvLayout, Weighting};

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
    /// Weighs a shared expert.
    pub shared_gate: Option<ProjectionPlan<'a>>,
    pub weighting: Weighting,
    pub gate_up: WeightPlan<'a>,
    pub activation: GatedActivation,
    pub down: WeightPlan<'a>,
    pub epilogue: Epilogue,
}

impl<'a> LayerPlan<'a> {
    pub fn new(checkpoint: &'a Checkpoint, spec: &'a LayerSpec) -> Result<Self> {
        let checked = match &spec.mixer {
            &Mixer::Attention(AttentionSpec { kv_heads, head_size, .. }) => {
                KvLayout::new(1, 1, kv_heads, head_size, head_size).map(drop)
            }
            Mixer::Delta(delta) => DeltaRule::check(delta.shape),
        };
        checked.map_err(|cause| Error::Unsupported(format!("this attention: {cause}")))?;
        let exit = exit_of(spec, spec.attention_output_norm.as_ref(), false)?;
        let attention = BranchPlan {
            input: ProjectionPlan::stacked(checkpoint, &spec.mixer.inputs(), Epilogue::new())?,
            output: ProjectionPlan::stacked(checkpoint, &[spec.mixer.output()], exit)?,
        };

        let (norm, feed_forward) = (spec.feed_forward_output_norm.as_ref(), &spec.feed_forward);
        let exit = exit_of(spec, norm, spec.residual_scale.is_some())?;
        let mlp = feed_forward.dense().map(|mlp| BranchPlan::mlp(checkpoint, mlp, exit));
        let routed = feed_forward.routed().map(|routed| RoutedPlan::new(checkpoint, routed, exit));
        match (mlp.transpose()?, routed.transpose()?) {
            (None, None) => Err(Error::Unsupported("this kind of feed-forward layer".into())),
            (Some(_), Some(routed)) if norm.is_some() != routed.spec.beside.is_some() => {
                Err(Error::Unsupported("these norms around an MLP beside experts".into()))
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
        dense.chain(self.routed.iter().flat_map(|routed| {
            let choosing = routed.shared_gate.iter().chain([&routed.router]);
            choosing.flat_map(ProjectionPlan::weights).chain([&routed.gate_up, &routed.down])
        }))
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
        let gate = spec.shared.as_ref().and_then(|shared| shared.gate.as_ref());
        let gate = gate.map(|gate| ProjectionPlan::stacked(checkpoint, &[gate], Epilogue::new()));
        Ok(Self {
            spec,
            shared_gate: gate.transpose()?,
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

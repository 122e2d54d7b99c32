//! Decides which of a layer's steps share a kernel, and refuses what none can run.

use libmir_models::{
    AttentionSpec, Checkpoint, InputBranchSpec, LayerSpec, Mixer, MlpSpec, NormSpec, ProjectionSpec,
};
use mircuda_ops::{DeltaRule, Epilogue, KvLayout, LatentAttention, LatentExpansion};

use super::role::Role;
use super::routed::RoutedPlan;
use super::weights::{ProjectionPlan, WeightPlan};
use crate::error::{Error, Result};

/// The products of one layer.
pub(crate) struct LayerPlan<'a> {
    pub spec: &'a LayerSpec,
    pub role: Role,
    pub attention: BranchPlan<'a>,
    /// The second projection on the way to the queries of latent attention.
    pub queries: Option<ProjectionPlan<'a>>,
    /// Its dense MLP, alone or beside experts.
    pub mlp: Option<BranchPlan<'a>>,
    pub routed: Option<RoutedPlan<'a>>,
    /// Brings in the layer's own input, over which its first product writes.
    pub input_branch: Option<BranchPlan<'a>>,
}

/// The projections before and after attention or an activation.
pub(crate) struct BranchPlan<'a> {
    pub input: ProjectionPlan<'a>,
    pub output: ProjectionPlan<'a>,
    /// Whether that gives a term of a sum across ranks.
    pub is_partial: bool,
}

impl<'a> LayerPlan<'a> {
    pub fn new(checkpoint: &'a Checkpoint, spec: &'a LayerSpec, role: Role) -> Result<Self> {
        check_mixer(&spec.mixer)?;
        let exit_of = |norm: Option<_>, scales_residual, is_partial: bool| {
            let exit = exit_of(spec, norm, scales_residual)?;
            let exit = if norm.is_some() || is_partial { exit } else { exit.with_residual() };
            Result::<_>::Ok(if role.adds_to_residual() { exit } else { Epilogue::new() })
        };
        let is_partial = spec.mixer.output().is_partial();
        let exit = exit_of(spec.attention_output_norm.as_ref(), false, is_partial)?;
        let mut attention =
            BranchPlan::new(checkpoint, &spec.mixer.inputs(), spec.mixer.output(), exit)?;
        let queries = spec.latent().and_then(|latent| latent.query_expansion.as_ref());
        let queries = queries
            .map(|(_, it)| ProjectionPlan::single(checkpoint, it, Epilogue::new()))
            .transpose()?;
        let input_branch = spec
            .input_branch
            .as_ref()
            .map(|it| BranchPlan::own_input(checkpoint, it))
            .transpose()?;

        let (norm, feed_forward) = (spec.feed_forward_output_norm.as_ref(), &spec.feed_forward);
        let scales_residual = spec.residual_scale.is_some() && input_branch.is_none();
        let exit = exit_of(norm, scales_residual, feed_forward.is_partial())?;
        let routed =
            feed_forward.routed().map(|it| RoutedPlan::new(checkpoint, it, exit)).transpose()?;
        let mlp =
            feed_forward.dense().filter(|_| routed.as_ref().is_none_or(|it| it.joined.is_none()));
        // A shared expert adds to what the others have written, even where that is a rank's term.
        let exit = if routed.is_some() && norm.is_none() { exit.with_residual() } else { exit };
        let mut mlp = mlp.map(|mlp| BranchPlan::mlp(checkpoint, mlp, exit)).transpose()?;
        if mlp.is_some()
            && routed.as_ref().is_some_and(|it| norm.is_some() != it.spec.beside.is_some())
        {
            return Err(Error::Unsupported("these norms around an MLP beside experts".into()));
        }
        if routed.is_some() && !role.adds_to_residual() {
            return Err(Error::Unsupported("convolutions around experts".into()));
        }
        for branch in mlp.iter_mut().chain([&mut attention]) {
            branch.output.adapters.iter_mut().for_each(|it| it.scale = spec.branch_scale);
        }
        Ok(Self { spec, role, attention, queries, mlp, routed, input_branch })
    }

    pub fn branches(&self) -> impl Iterator<Item = &BranchPlan<'a>> + Clone {
        std::iter::once(&self.attention).chain(&self.mlp).chain(&self.input_branch)
    }

    /// Those through which every row passes, but for a router's.
    pub fn projections(&self) -> impl Iterator<Item = &ProjectionPlan<'a>> {
        self.branches().flat_map(|it| [&it.input, &it.output]).chain(&self.queries)
    }

    pub fn weights(&self) -> impl Iterator<Item = &WeightPlan<'a>> {
        (self.projections().flat_map(ProjectionPlan::weights))
            .chain(self.routed.iter().flat_map(RoutedPlan::weights))
    }

    /// The device memory of the matrices that are none of its weights.
    pub fn other_bytes(&self) -> usize {
        let adapters = self.projections().flat_map(|it| &it.adapters).map(|it| it.layout.bytes());
        adapters.chain(self.spec.latent().map(|latent| LatentExpansion::bytes(latent.shape))).sum()
    }
}

impl<'a> BranchPlan<'a> {
    /// The outputs of `inputs` lie side by side.
    pub fn new(
        checkpoint: &'a Checkpoint,
        inputs: &[&'a ProjectionSpec],
        output: &'a ProjectionSpec,
        exit: Epilogue,
    ) -> Result<Self> {
        Ok(Self {
            input: ProjectionPlan::stacked(checkpoint, inputs, Epilogue::new())?,
            output: ProjectionPlan::single(checkpoint, output, exit)?,
            is_partial: output.is_partial(),
        })
    }

    fn mlp(checkpoint: &'a Checkpoint, spec: &'a MlpSpec, exit: Epilogue) -> Result<Self> {
        Ok(Self {
            input: ProjectionPlan::gated(checkpoint, [&spec.gate, &spec.up], spec.activation)?,
            output: ProjectionPlan::single(checkpoint, &spec.down, exit)?,
            is_partial: spec.down.is_partial(),
        })
    }

    fn own_input(checkpoint: &'a Checkpoint, spec: &'a InputBranchSpec) -> Result<Self> {
        Ok(Self {
            input: ProjectionPlan::single(
                checkpoint,
                &spec.gate,
                Epilogue::new().with_activation(spec.activation),
            )?,
            output: ProjectionPlan::single(checkpoint, &spec.output, Epilogue::new())?,
            is_partial: false,
        })
    }

    pub fn weights(&self) -> impl Iterator<Item = &WeightPlan<'a>> {
        self.input.weights().chain(self.output.weights())
    }
}

fn check_mixer(mixer: &Mixer) -> Result<()> {
    let is_shared = |norm: &Option<NormSpec>| norm.as_ref().is_some_and(NormSpec::is_shared);
    let checked = match mixer {
        Mixer::Attention(it) if is_shared(&it.key_norm) && !is_shared(&it.query_norm) => {
            return Err(Error::Unsupported("ranks that share a norm of the keys alone".into()));
        }
        &Mixer::Attention(AttentionSpec { kv_heads, head_size, .. }) => {
            KvLayout::new(1, 1, kv_heads, head_size, head_size).map(drop)
        }
        Mixer::Latent(latent) => match latent.query.output_features() {
            rank if rank.is_multiple_of(8) => LatentAttention::check(latent.shape),
            rank => {
                return Err(Error::Unsupported(format!(
                    "queries made of {rank} elements, which is no multiple of 8"
                )));
            }
        },
        Mixer::Delta(delta) => DeltaRule::check(delta.shape),
    };
    checked.map_err(|cause| Error::Unsupported(format!("this attention: {cause}")))
}

/// The epilogue of a branch's last product, but for any addition. Only the kernel of a `norm` after it can scale the
/// residual stream.
fn exit_of(spec: &LayerSpec, norm: Option<&NormSpec>, scales_residual: bool) -> Result<Epilogue> {
    match norm {
        Some(_) if spec.branch_scale == 1.0 => Ok(Epilogue::new()),
        None if !scales_residual => Ok(Epilogue::new().with_scale(spec.branch_scale)),
        _ => Err(Error::Unsupported("this combination of a layer's norms and scales".into())),
    }
}

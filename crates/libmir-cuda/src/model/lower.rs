//! Loads what a layer's plan describes.

use std::convert::identity;
use std::sync::Arc;

use libmir_models::{AttentionSpec, LayerSpec, Mixer, NormSpec, SigmoidSpec};
use mircuda_ops::{
    AttentionSettings, HeadTransform, LatentWeights, NormWeight, RouterSettings, SigmoidRanking,
};

use super::layer::{Branch, Layer, Mixing, OutputNorm, Routed};
use super::loader::Loader;
use crate::error::Result;
use crate::plan::{BranchPlan, LayerPlan, Role, RoutedPlan};

pub(super) fn layers(loader: &mut Loader, plans: &[LayerPlan]) -> Result<Vec<Layer>> {
    plans.iter().map(|plan| layer(loader, plan)).collect()
}

fn layer(loader: &mut Loader, plan: &LayerPlan) -> Result<Layer> {
    let LayerSpec { attention_norm, feed_forward_norm, residual_scale, input_branch, .. } =
        plan.spec;
    let exit = output_norm(loader, plan.spec.attention_output_norm.as_ref(), 1.0)?;
    let norm = loader.optional_norm(attention_norm.as_ref())?.map(Arc::new);
    let attention = branch(loader, norm, &plan.attention, exit)?;
    let mut shared_norms = [None, None];
    let mixing = match &plan.spec.mixer {
        Mixer::Attention(spec) => {
            let (mut heads, settings) = head_settings(loader, spec, plan.role)?;
            let is_shared =
                |norm: &Option<NormSpec>| norm.as_ref().is_some_and(NormSpec::is_shared);
            shared_norms = [
                heads.query_norm.take_if(|_| is_shared(&spec.query_norm)),
                heads.key_norm.take_if(|_| is_shared(&spec.key_norm)),
            ];
            Mixing::Attention(heads, settings)
        }
        Mixer::Latent(spec) => Mixing::Latent(
            LatentWeights { skipped: plan.role.skipped(), ..loader.latent(spec)? }.into(),
            loader.optional_projection(plan.queries.as_ref())?,
        ),
        Mixer::Delta(spec) => Mixing::Delta(loader.delta(spec)?),
    };

    // The last branch scales the residual stream.
    let scale = residual_scale.as_ref().map_or(Ok(1.0), |scale| loader.scalar(scale))?;
    let exit = output_norm(loader, input_branch.as_ref().map(|it| &it.output_norm), scale)?;
    let scale = if exit.is_some() { 1.0 } else { scale };
    let input_branch =
        plan.input_branch.as_ref().map(|it| branch(loader, None, it, exit)).transpose()?;

    let mut exit = output_norm(loader, plan.spec.feed_forward_output_norm.as_ref(), scale)?;
    let norm = loader.optional_norm(feed_forward_norm.as_ref())?.map(Arc::new);
    // Beside experts, an MLP leaves the way back to them.
    let routed =
        plan.routed.as_ref().map(|it| routed(loader, norm.clone(), it, exit.take())).transpose()?;
    let mlp = plan.mlp.as_ref().map(|mlp| branch(loader, norm, mlp, exit)).transpose()?;
    Ok(Layer { attention, shared_norms, mixing, mlp, routed, input_branch })
}

fn output_norm(
    loader: &mut Loader,
    norm: Option<&NormSpec>,
    residual_scale: f32,
) -> Result<Option<OutputNorm>> {
    Ok(loader.optional_norm(norm)?.map(|weight| OutputNorm { weight, residual_scale }))
}

pub(super) fn branch(
    loader: &mut Loader,
    input_norm: Option<Arc<NormWeight>>,
    plan: &BranchPlan,
    output_norm: Option<OutputNorm>,
) -> Result<Branch> {
    Ok(Branch {
        input_norm,
        input: loader.projection(&plan.input)?,
        output: loader.projection(&plan.output)?,
        is_partial: plan.is_partial,
        output_norm,
    })
}

fn routed(
    loader: &mut Loader,
    input_norm: Option<Arc<NormWeight>>,
    plan: &RoutedPlan,
    output_norm: Option<OutputNorm>,
) -> Result<Routed> {
    let (router, beside) = (&plan.spec.router, plan.spec.beside.as_ref());
    let mut settings = RouterSettings::new(router.selected, router.weighting);
    (settings.scale, settings.shared) = (router.weight_scale, plan.joined);
    if let Some(SigmoidSpec { biases, groups }) = &router.sigmoid {
        settings.sigmoid =
            Some(SigmoidRanking { biases: loader.vector(biases, identity)?, groups: *groups });
    }
    settings.expert_scales = loader.optional_floats(router.expert_scales.as_ref())?;
    let mlp_norm = loader.optional_norm(beside.map(|beside| &beside.mlp_output_norm))?;
    let experts_norm = loader.optional_norm(beside.map(|beside| &beside.experts_output_norm))?;
    let own_norm = loader.optional_norm(beside.map(|beside| &beside.experts_norm))?;
    Ok(Routed {
        router_norm: loader.optional_norm(router.norm.as_ref())?,
        router: loader.projection(&plan.router)?,
        settings,
        shared_gate: loader.optional_projection(plan.shared_gate.as_ref())?,
        input_norm: own_norm.map(Arc::new).or(input_norm),
        gate_up: loader.bank(&plan.gate_up)?,
        activation: plan.spec.experts[0].activation,
        down: loader.bank(&plan.down)?,
        own_experts: plan.own_experts(),
        epilogue: plan.epilogue,
        is_partial: plan.own_experts().is_some() || plan.spec.experts[0].down.is_partial(),
        part_norms: mlp_norm.zip(experts_norm),
        output_norm,
    })
}

pub(super) fn head_settings(
    loader: &mut Loader,
    spec: &AttentionSpec,
    role: Role,
) -> Result<(HeadTransform, AttentionSettings)> {
    let mut transform = HeadTransform::default();
    transform.query_norm = loader.optional_norm(spec.query_norm.as_ref())?;
    transform.key_norm =
        loader.optional_norm(spec.key_norm.as_ref().filter(|_| spec.shares.is_none()))?;
    transform.value_norm_epsilon = spec.value_norm_epsilon;
    transform.rope = Some(loader.rope(&spec.rope)?);
    transform.query_growth = spec.rope.query_growth.map(|growth| (growth.rate, growth.period));
    let mut settings = AttentionSettings::new(spec.scale);
    settings.window = spec.window;
    settings.looks_ahead = spec.two_way_spans && role == Role::Model;
    (settings.sight, settings.skipped) = (role.sight(spec), role.skipped());
    settings.sinks = loader.optional_floats(spec.sinks.as_ref())?;
    settings.is_gated = spec.gate.is_some();
    Ok((transform, settings))
}

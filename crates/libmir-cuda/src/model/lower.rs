//! Loads what a layer's plan describes.

use std::sync::Arc;

use libmir_models::{AttentionSpec, LayerSpec, Mixer, NormSpec};
use mircuda_ops::{AttentionSettings, HeadTransform, NormWeight, RouterSettings};

use super::layer::{Branch, Layer, Mixing, OutputNorm, Routed};
use super::loader::Loader;
use crate::error::Result;
use crate::plan::{BranchPlan, LayerPlan, RoutedPlan};

pub(super) fn layers(loader: &mut Loader, plans: &[LayerPlan]) -> Result<Vec<Layer>> {
    plans.iter().map(|plan| layer(loader, plan)).collect()
}

fn layer(loader: &mut Loader, plan: &LayerPlan) -> Result<Layer> {
    let LayerSpec { attention_norm, feed_forward_norm, residual_scale, .. } = plan.spec;
    let exit = output_norm(loader, plan.spec.attention_output_norm.as_ref(), 1.0)?;
    let norm = loader.norm(attention_norm)?.into();
    let attention = branch(loader, &norm, &plan.attention, exit)?;
    let mixing = match &plan.spec.mixer {
        Mixer::Attention(spec) => head_settings(loader, spec)?,
        Mixer::Delta(spec) => Mixing::Delta(loader.delta(spec)?),
    };

    let scale = residual_scale.as_ref().map_or(Ok(1.0), |scale| loader.scalar(scale))?;
    let mut exit = output_norm(loader, plan.spec.feed_forward_output_norm.as_ref(), scale)?;
    let norm = &loader.norm(feed_forward_norm)?.into();
    // Beside experts, an MLP leaves the way back to them.
    let routed = plan.routed.as_ref().map(|it| routed(loader, norm, it, exit.take()));
    let mlp = plan.mlp.as_ref().map(|mlp| branch(loader, norm, mlp, exit));
    Ok(Layer { attention, mixing, mlp: mlp.transpose()?, routed: routed.transpose()? })
}

fn output_norm(
    loader: &mut Loader,
    norm: Option<&NormSpec>,
    residual_scale: f32,
) -> Result<Option<OutputNorm>> {
    Ok(loader.optional_norm(norm)?.map(|weight| OutputNorm { weight, residual_scale }))
}

fn branch(
    loader: &mut Loader,
    input_norm: &Arc<NormWeight>,
    plan: &BranchPlan,
    output_norm: Option<OutputNorm>,
) -> Result<Branch> {
    Ok(Branch {
        input_norm: input_norm.clone(),
        input: loader.projection(&plan.input)?,
        output: loader.projection(&plan.output)?,
        output_norm,
    })
}

fn routed(
    loader: &mut Loader,
    input_norm: &Arc<NormWeight>,
    plan: &RoutedPlan,
    output_norm: Option<OutputNorm>,
) -> Result<Routed> {
    let (router, beside) = (&plan.spec.router, plan.spec.beside.as_ref());
    let mut settings = RouterSettings::new(router.selected, plan.weighting);
    settings.expert_scales = loader.optional_floats(router.expert_scales.as_ref())?;
    let mlp_norm = loader.optional_norm(beside.map(|beside| &beside.mlp_output_norm))?;
    let experts_norm = loader.optional_norm(beside.map(|beside| &beside.experts_output_norm))?;
    let own_norm = loader.optional_norm(beside.map(|beside| &beside.experts_norm))?;
    Ok(Routed {
        router_norm: loader.optional_norm(router.norm.as_ref())?,
        router: loader.projection(&plan.router)?,
        settings,
        shared_gate: plan.shared_gate.as_ref().map(|gate| loader.projection(gate)).transpose()?,
        input_norm: own_norm.map_or_else(|| input_norm.clone(), Arc::new),
        gate_up: loader.bank(&plan.gate_up)?,
        activation: plan.activation,
        down: loader.bank(&plan.down)?,
        epilogue: plan.epilogue,
        part_norms: mlp_norm.zip(experts_norm),
        output_norm,
    })
}

fn head_settings(loader: &mut Loader, spec: &AttentionSpec) -> Result<Mixing> {
    let mut transform = HeadTransform::default();
    transform.query_norm = loader.optional_norm(spec.query_norm.as_ref())?;
    transform.key_norm =
        loader.optional_norm(spec.key_norm.as_ref().filter(|_| spec.shares.is_none()))?;
    transform.value_norm_epsilon = spec.value_norm_epsilon;
    transform.rope = Some(loader.rope(&spec.rope)?);
    let mut settings = AttentionSettings::new(spec.scale);
    settings.window = spec.window;
    settings.looks_ahead = spec.two_way_spans;
    settings.sinks = loader.optional_floats(spec.sinks.as_ref())?;
    settings.is_gated = spec.gate.is_some();
    Ok(Mixing::Attention(transform, settings))
}

//! Decides which of a decoder's steps share a kernel.

use std::sync::Arc;

use libmir_models::{
    self as models, Activation, AttentionSpec, DecoderSpec, FeedForwardSpec, LayerSpec, MlpSpec,
    NormSpec, ProjectionSpec, RoutedSpec,
};
use mircuda_ops::{
    AttentionSettings, Epilogue, ExpertsSpec, GatedActivation, HeadTransform, KvLayout,
    RouterSettings, Weighting,
};

use super::layer::{Branch, FeedForward, Layer, Merge, OutputNorm, Routed};
use super::loader::Loader;
use super::{Projection, Weights};
use crate::{Error, Result};

/// Refuses a layer that the kernels cannot run.
pub(super) fn check(spec: &LayerSpec) -> Result<()> {
    let AttentionSpec { kv_heads, head_size, .. } = spec.attention;
    KvLayout::new(1, 1, kv_heads, head_size, head_size)
        .map_err(|cause| Error::Unsupported(format!("this attention: {cause}")))?;
    if let Some(RoutedSpec { router, experts, .. }) = spec.feed_forward.routed() {
        ExpertsSpec::new(1, router.selected, experts.len(), 1)
            .map_err(|cause| Error::Unsupported(format!("this router: {cause}")))?;
    }
    Ok(())
}

pub(super) fn decoder<'a>(loader: &mut Loader<'a>, spec: &'a DecoderSpec) -> Result<Weights> {
    let embedding = loader.matrix(&spec.embedding)?;
    let layers = spec.layers.iter().map(|spec| layer(loader, spec)).collect::<Result<_>>()?;
    let head =
        if spec.has_tied_head() { Arc::clone(&embedding) } else { loader.matrix(&spec.head)? };
    let epilogue = spec
        .logit_softcap
        .into_iter()
        .fold(Epilogue::new().with_scale(spec.logit_scale), Epilogue::with_softcap);
    Ok(Weights {
        spec: spec.clone(),
        embedding,
        layers,
        final_norm: loader.norm(&spec.final_norm)?,
        head: loader.single(head, epilogue)?,
        bytes: loader.device_bytes(),
    })
}

/// How a branch joins the residual stream.
struct Exit {
    epilogue: Epilogue,
    norm: Option<OutputNorm>,
}

impl Exit {
    fn new(
        loader: &mut Loader,
        spec: &LayerSpec,
        norm: Option<&NormSpec>,
        residual_scale: f32,
    ) -> Result<Self> {
        let norm = loader.optional_norm(norm)?.map(|weight| OutputNorm { weight, residual_scale });
        match norm {
            Some(_) if spec.branch_scale == 1.0 => Ok(Self { epilogue: Epilogue::new(), norm }),
            None if residual_scale == 1.0 => Ok(Self {
                epilogue: Epilogue::new().with_scale(spec.branch_scale).with_residual(),
                norm,
            }),
            _ => Err(Error::Unsupported("this combination of a layer's norms and scales".into())),
        }
    }
}

pub(super) fn layer<'a>(loader: &mut Loader<'a>, spec: &'a LayerSpec) -> Result<Layer> {
    let AttentionSpec { query, key, value, output, .. } = &spec.attention;
    let heads = loader.stacked([query, key, value], Epilogue::new())?;
    let exit = Exit::new(loader, spec, spec.attention_output_norm.as_ref(), 1.0)?;
    let attention = branch(loader, &spec.attention_norm, heads, output, exit)?;
    let (transform, settings) = head_settings(loader, &spec.attention)?;

    let residual_scale =
        spec.residual_scale.as_ref().map_or(Ok(1.0), |scale| loader.scalar(scale))?;
    let exit = Exit::new(loader, spec, spec.feed_forward_output_norm.as_ref(), residual_scale)?;
    let feed_forward = match &spec.feed_forward {
        FeedForwardSpec::Dense(dense) => {
            FeedForward::Dense(mlp(loader, &spec.feed_forward_norm, dense, exit)?.into())
        }
        FeedForwardSpec::Routed(experts) => {
            FeedForward::Routed(routed(loader, &spec.feed_forward_norm, experts, exit)?.into())
        }
        _ => return Err(Error::Unsupported("this kind of feed-forward layer".into())),
    };
    Ok(Layer { attention, transform, settings, feed_forward })
}

fn branch<'a>(
    loader: &mut Loader<'a>,
    input_norm: &NormSpec,
    input: Projection,
    output: &'a ProjectionSpec,
    exit: Exit,
) -> Result<Branch> {
    Ok(Branch {
        input_norm: loader.norm(input_norm)?,
        input,
        output: loader.stacked([output], exit.epilogue)?,
        output_norm: exit.norm,
    })
}

fn mlp<'a>(
    loader: &mut Loader<'a>,
    input_norm: &NormSpec,
    spec: &'a MlpSpec,
    exit: Exit,
) -> Result<Branch> {
    let gated = loader.gated(&spec.gate, &spec.up, activation(spec)?)?;
    branch(loader, input_norm, gated, &spec.down, exit)
}

fn routed<'a>(
    loader: &mut Loader<'a>,
    norm: &'a NormSpec,
    spec: &'a RoutedSpec,
    exit: Exit,
) -> Result<Routed> {
    let RoutedSpec { router, experts, beside, .. } = spec;
    let epilogue = exit.epilogue;
    let (input_norm, merge) = match (beside, exit.norm) {
        (None, output_norm) => (norm, output_norm.map_or(Merge::Directly, Merge::Normed)),
        (Some(_), None) => {
            return Err(Error::Unsupported("an MLP beside experts with no norm after them".into()));
        }
        (Some(beside), Some(output_norm)) => {
            let (mlp_norm, experts_norm) =
                (loader.norm(&beside.mlp_output_norm)?, loader.norm(&beside.experts_output_norm)?);
            (
                &beside.experts_norm,
                Merge::Beside {
                    mlp: mlp(loader, norm, &beside.mlp, Exit { epilogue, norm: None })?.into(),
                    mlp_norm,
                    experts_norm,
                    norm: output_norm,
                },
            )
        }
    };
    let mut settings = RouterSettings::new(router.selected, weighting(router.weighting)?);
    settings.expert_scales = router
        .expert_scales
        .as_ref()
        .map(|scales| loader.vector(scales, |scale| scale))
        .transpose()?;
    Ok(Routed {
        router_norm: loader.optional_norm(router.norm.as_ref())?,
        router: loader
            .stacked([&router.projection], Epilogue::new().with_scale(router.logit_scale))?,
        settings,
        input_norm: loader.norm(input_norm)?,
        gate_up: loader.bank(experts.iter().map(|expert| [&expert.gate, &expert.up]))?,
        activation: activation(&experts[0])?,
        down: loader.bank(experts.iter().map(|expert| [&expert.down]))?,
        epilogue,
        merge,
    })
}

fn activation(spec: &MlpSpec) -> Result<GatedActivation> {
    match spec.activation {
        Activation::Silu => Ok(GatedActivation::Silu),
        Activation::GeluTanh => Ok(GatedActivation::GeluTanh),
        Activation::Clamped { alpha, limit } => Ok(GatedActivation::Clamped { alpha, limit }),
        other => Err(Error::unsupported(other)),
    }
}

fn weighting(weighting: models::Weighting) -> Result<Weighting> {
    match weighting {
        models::Weighting::AmongSelected => Ok(Weighting::AmongSelected),
        models::Weighting::AmongAll => Ok(Weighting::AmongAll),
        other => Err(Error::unsupported(other)),
    }
}

fn head_settings(
    loader: &mut Loader,
    spec: &AttentionSpec,
) -> Result<(HeadTransform, AttentionSettings)> {
    let mut transform = HeadTransform::default();
    transform.query_norm = loader.optional_norm(spec.query_norm.as_ref())?;
    transform.key_norm = loader.optional_norm(spec.key_norm.as_ref())?;
    transform.value_norm_epsilon = spec.value_norm_epsilon;
    transform.rope = Some(loader.rope(&spec.rope)?);
    let mut settings = AttentionSettings::new(spec.scale);
    settings.window = spec.window;
    settings.looks_ahead = spec.two_way_spans;
    settings.sinks =
        spec.sinks.as_ref().map(|sinks| loader.vector(sinks, |sink| sink)).transpose()?;
    Ok((transform, settings))
}

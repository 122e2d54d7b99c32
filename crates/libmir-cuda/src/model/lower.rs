//! Decides which of a decoder's steps share a kernel.

use std::sync::Arc;

use libmir_models::{
    Activation, AttentionSpec, DecoderSpec, FeedForwardSpec, LayerSpec, MlpSpec, NormSpec,
    ProjectionSpec,
};
use mircuda_ops::{AttentionSettings, Epilogue, GatedActivation, HeadTransform};

use super::loader::Loader;
use super::{Branch, Layer, Projection, Weights};
use crate::{Error, Result};

pub(super) fn decoder<'a>(loader: &mut Loader<'a>, spec: &'a DecoderSpec) -> Result<Weights> {
    let embedding = loader.matrix(&spec.embedding)?;
    let layers = spec.layers.iter().map(|spec| layer(loader, spec)).collect::<Result<_>>()?;
    let head =
        if spec.has_tied_head() { Arc::clone(&embedding) } else { loader.matrix(&spec.head)? };
    let epilogue =
        spec.logit_softcap.map_or(Epilogue::new(), |cap| Epilogue::new().with_softcap(cap));
    Ok(Weights {
        spec: spec.clone(),
        embedding,
        layers,
        final_norm: loader.norm(&spec.final_norm)?,
        head: loader.single(head, epilogue)?,
        bytes: loader.device_bytes(),
    })
}

pub(super) fn mlp(spec: &LayerSpec) -> Result<(&MlpSpec, GatedActivation)> {
    let FeedForwardSpec::Dense(mlp) = &spec.feed_forward else {
        return Err(Error::Unsupported("this kind of feed-forward layer".into()));
    };
    match mlp.activation {
        Activation::Silu => Ok((mlp, GatedActivation::Silu)),
        Activation::GeluTanh => Ok((mlp, GatedActivation::GeluTanh)),
        other => Err(Error::unsupported(other)),
    }
}

fn layer<'a>(loader: &mut Loader<'a>, spec: &'a LayerSpec) -> Result<Layer> {
    let AttentionSpec { query, key, value, output, .. } = &spec.attention;
    let heads = loader.stacked([query, key, value], Epilogue::new())?;
    let attention =
        branch(loader, &spec.attention_norm, heads, output, spec.attention_output_norm.as_ref())?;

    let (MlpSpec { gate, up, down, .. }, activation) = mlp(spec)?;
    let gated = loader.gated(gate, up, activation)?;
    let feed_forward = branch(
        loader,
        &spec.feed_forward_norm,
        gated,
        down,
        spec.feed_forward_output_norm.as_ref(),
    )?;

    let (transform, settings) = head_settings(loader, &spec.attention)?;
    Ok(Layer { attention, transform, settings, feed_forward })
}

fn branch<'a>(
    loader: &mut Loader<'a>,
    input_norm: &NormSpec,
    input: Projection,
    output: &'a ProjectionSpec,
    output_norm: Option<&NormSpec>,
) -> Result<Branch> {
    let epilogue =
        if output_norm.is_some() { Epilogue::new() } else { Epilogue::new().with_residual() };
    Ok(Branch {
        input_norm: loader.norm(input_norm)?,
        input,
        output: loader.stacked([output], epilogue)?,
        output_norm: loader.optional_norm(output_norm)?,
    })
}

fn head_settings(
    loader: &mut Loader,
    spec: &AttentionSpec,
) -> Result<(HeadTransform, AttentionSettings)> {
    let mut transform = HeadTransform::default();
    transform.query_norm = loader.optional_norm(spec.query_norm.as_ref())?;
    transform.key_norm = loader.optional_norm(spec.key_norm.as_ref())?;
    transform.rope = Some(loader.rope(&spec.rope)?);
    let mut settings = AttentionSettings::new(spec.scale);
    settings.window = spec.window;
    settings.sinks =
        spec.sinks.as_ref().map(|sinks| loader.vector(sinks, |sink| sink)).transpose()?;
    Ok((transform, settings))
}

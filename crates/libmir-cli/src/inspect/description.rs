//! What a model is, in words.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::Result;
use indicatif::{DecimalBytes, HumanCount};
use libmir_models::{
    Activation, AttentionSpec, Checkpoint, DecoderSpec, DeltaShape, DeltaSpec, Error, InputScale,
    LatentShape, LatentSpec, LayerSpec, Mixer, MlpSpec, StoredType, TowerLayers,
};

use crate::terminal::print_field;

pub fn print_architecture(spec: &DecoderSpec) -> Result<()> {
    print_field("architecture", &spec.family)?;
    print_field("parameters", HumanCount(spec.parameter_count()))?;
    let active = spec.active_parameter_count();
    if active < spec.parameter_count() {
        print_field("active", format_args!("{} for each token", HumanCount(active)))?;
    }
    print_field("hidden size", spec.hidden_size)?;
    let head = if spec.has_tied_head() { "tied" } else { "separate" };
    print_field("vocabulary", format_args!("{}, with a {head} head", spec.vocabulary))?;
    print_field("context", spec.max_context)?;
    if let Some(cap) = spec.logit_softcap {
        print_field("logit softcap", cap)?;
    }

    let mut kinds: Vec<(String, usize)> = Vec::new();
    for description in spec.layers.iter().map(describe_layer) {
        match kinds.iter_mut().find(|(kind, _)| *kind == description) {
            Some((_, count)) => *count += 1,
            None => kinds.push((description, 1)),
        }
    }
    kinds.iter().try_for_each(|(kind, count)| print_field("layers", format!("{count} with {kind}")))
}

/// A tower that cannot be used does not keep the decoder from running.
pub fn print_vision(checkpoint: Checkpoint) -> Result<()> {
    let checkpoint = match checkpoint.with_vision() {
        Ok(checkpoint) => checkpoint,
        Err(Error::NoVision { .. }) => return Ok(()),
        Err(error) => return print_field("vision tower", format_args!("unusable: {error}")),
    };
    let Some(spec) = checkpoint.vision() else { return Ok(()) };
    let (parameters, width) = (HumanCount(spec.parameter_count()), spec.hidden_size);
    print_field("vision tower", format_args!("{parameters} more parameters, hidden size {width}"))?;
    let (count, layer) = match &spec.layers {
        TowerLayers::Gated(layers) => (layers.len(), describe_layer(&layers[0])),
        TowerLayers::Plain(layers) => {
            let (heads, width) =
                (describe_attention(&layers[0].attention), layers[0].mlp.up.output_features());
            (layers.len(), format!("{heads}, a GELU MLP of {width}"))
        }
    };
    print_field("tower layers", format_args!("{count} with {layer}"))?;
    let (tokens, block) = (spec.max_tokens, spec.block_size());
    print_field("images", format_args!("up to {tokens} tokens, each of {block} x {block} pixels"))
}

/// Says nothing of a model that rounds none.
pub fn print_activations(checkpoint: &Checkpoint) -> Result<()> {
    let mut kinds = BTreeSet::new();
    for spec in checkpoint.spec().matrices() {
        kinds.extend(checkpoint.matrix(spec)?.input_scale().map(|scale| match scale {
            InputScale::Fixed(_) => "fixed scales".into(),
            InputScale::Token => "a scale for each token".into(),
            InputScale::Group => format!("a scale for each {} columns", InputScale::GROUP_SIZE),
        }));
    }
    if kinds.is_empty() {
        return Ok(());
    }
    print_field("activations", format_args!("FP8, with {}", Vec::from_iter(kinds).join(", or ")))
}

fn describe_layer(layer: &LayerSpec) -> String {
    let dense = layer.feed_forward.dense().map(|mlp| format!("a {}", describe_mlp(mlp)));
    let experts = layer.feed_forward.routed().and_then(|routed| {
        let (selected, count) = (routed.router.selected, routed.experts.len());
        let mlp = describe_mlp(routed.experts.first()?);
        Some(format!("{selected} of {count} experts, each a {mlp}"))
    });
    let feed_forward = dense.into_iter().chain(experts).collect::<Vec<_>>().join(" beside ");
    format!("{}, {feed_forward}", describe_mixer(&layer.mixer))
}

fn describe_mixer(mixer: &Mixer) -> String {
    match mixer {
        Mixer::Attention(attention) => describe_attention(attention),
        Mixer::Latent(LatentSpec { shape, .. }) => {
            let LatentShape { heads, latent_size, rotary_size, .. } = shape;
            format!("{heads} heads over a latent of {latent_size} + {rotary_size}")
        }
        Mixer::Delta(DeltaSpec { shape, .. }) => {
            let DeltaShape { value_heads, key_size, value_size, .. } = shape;
            format!("{value_heads} gated delta states of {key_size} x {value_size}")
        }
    }
}

fn describe_attention(spec: &AttentionSpec) -> String {
    let AttentionSpec { query_heads, kv_heads, head_size, window, .. } = spec;
    let reach = window.map_or("full attention".into(), |w| format!("a window of {w}"));
    format!("{query_heads} query and {kv_heads} KV heads of {head_size}, {reach}")
}

fn describe_mlp(mlp: &MlpSpec) -> String {
    let width = mlp.gate.output_features();
    match &mlp.activation {
        Activation::Clamped { .. } => format!("clamped MLP of {width}"),
        activation => format!("{activation:?} MLP of {width}"),
    }
}

/// The size, and each format with its share of the parameters, the commonest first.
pub fn formats(checkpoint: &Checkpoint) -> String {
    let mut types: Vec<_> = checkpoint.stored_types().into_iter().collect();
    types.sort_by_key(|&(_, count)| Reverse(count));
    let percent = checkpoint.spec().parameter_count() as f64 / 100.0;
    let describe = |&(stored, count): &(StoredType, u64)| match count as f64 / percent {
        _ if types.len() == 1 => stored.to_string(),
        ..0.1 => format!("under 0.1% {stored}"),
        share => format!("{:.1}% {stored}", share.min(99.9)),
    };
    let shares: Vec<_> = types.iter().map(describe).collect();
    format!("{} of {}", DecimalBytes(checkpoint.stored_bytes()), shares.join(", "))
}

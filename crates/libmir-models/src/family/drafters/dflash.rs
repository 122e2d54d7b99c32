//! DFlash: Qwen3's layers, which fill in a block of masks. DFlash 2 adds convolutions and a selector.

use serde_json::json;

use super::stack::{LAYER_SECTION, MAX_SIZE, Stack, flattened};
use crate::family::select::refuse_unless_off;
use crate::{
    BlockConvolution, BlockSpec, Config, DecoderSpec, DraftMethod, DraftingSpec, MatrixSpec, Mixer,
    ModelFiles, ProjectionSpec, Result, SelectorSpec, VectorSpec,
};

const TAPS: &str = "target_layer_ids";
const REFUSED: [(&str, &str); 2] = [
    ("sample_from_anchor", "each mask must give the token in its own place"),
    ("markov_rank", "DSpark's heads are not implemented"),
];

pub(super) fn describe(files: &ModelFiles, target: &DecoderSpec) -> Result<DecoderSpec> {
    let settings = flattened(files.config(), "dflash_config")?;
    refuse_unless_off(&settings, &REFUSED)?;
    let (layers, usual_size) = match settings.section(LAYER_SECTION)? {
        Some(nested) => (
            nested
                .with("use_sliding_window", true.into())
                .with_defaults(json!({ "head_dim": null })),
            8,
        ),
        None => (files.config().clone(), 16),
    };
    let mut stack = Stack::new(files, layers.with("model_type", "qwen3".into()), target)?;
    let (width, count) = (stack.spec.hidden_size, stack.spec.layers.len());

    let size = settings.whole("block_size", 2, MAX_SIZE)?.unwrap_or(usual_size);
    let (is_causal, slides_both_ways) =
        (settings.flag("is_causal")?, settings.flag("sliding_window_non_causal")?);
    for layer in &mut stack.spec.layers {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            let usually = attention.window.is_some() && slides_both_ways != Some(true);
            attention.two_way_spans = !is_causal.unwrap_or(usually);
        }
    }
    stack.spec.embedding_scale = settings.positive("input_embedding_scale")?.unwrap_or(1.0);
    stack.spec.logit_scale = settings.positive("output_multiplier")?.unwrap_or(1.0);
    stack.spec.logit_softcap = settings.nonzero("final_logit_softcapping")?;

    let mask_token = settings.whole("mask_token_id", 0, target.vocabulary - 1)?;
    let block = BlockSpec {
        size,
        mask_token: mask_token.ok_or_else(|| settings.invalid("mask_token_id", "a token"))? as u32,
        convolutions: convolutions(&settings, count, width)?,
        selector: selector(&settings, files, [target.vocabulary, width])?,
    };
    let taps = taps(&settings, count, target.layers.len())?;
    let drafting = DraftingSpec {
        fusion: Some(stack.fusion(&taps, TAPS)?),
        taps,
        feature_norm: Some(stack.model.norm("hidden_norm", width)?),
        ..DraftingSpec::new(DraftMethod::Block(block))
    };
    stack.finish("dflash", files, drafting)
}

/// By default there is one for each of its own layers, spread evenly.
fn taps(settings: &Config, own: usize, layers: usize) -> Result<Vec<usize>> {
    if let Some(taps) = settings.indices("aux_hidden_state_layer_ids")? {
        return Ok(taps);
    }
    let spread = |index: usize| match own {
        1 => layers / 2,
        _ => (1.0 + index as f64 * (layers as f64 - 4.0) / (own - 1) as f64).round_ties_even()
            as usize,
    };
    let givers = settings.indices(TAPS)?.unwrap_or_else(|| (0..own).map(spread).collect());
    Ok(givers.into_iter().map(|layer| layer.saturating_add(1)).collect())
}

fn convolutions(
    settings: &Config,
    layers: usize,
    width: usize,
) -> Result<Vec<[BlockConvolution; 2]>> {
    const GROUP: &str = "conv_group_size";
    let Some(taps) = settings.size("conv_kernel_size", 1 << 8)? else { return Ok(Vec::new()) };
    let group = settings.required_size(GROUP, width)?;
    if !width.is_multiple_of(group) {
        return Err(settings.invalid(GROUP, format!("a divisor of {width}")));
    }
    let of_layer = |layer| {
        ["attention_conv", "mlp_conv"].map(|module| {
            let name = |tensor| format!("layers.{layer}.{module}.{tensor}");
            let shape = [2 * taps * width / group, width];
            BlockConvolution {
                taps,
                base: VectorSpec::new(name("base_kernel"), 2 * taps * width),
                change: ProjectionSpec::new(name("kernel_projection.weight"), shape, false),
            }
        })
    };
    Ok((0..layers).map(of_layer).collect())
}

fn selector(
    settings: &Config,
    files: &ModelFiles,
    [vocabulary, width]: [usize; 2],
) -> Result<Option<SelectorSpec>> {
    let Some(rank) = settings.size("selector_rank", MAX_SIZE)? else { return Ok(None) };
    let table = |name: &str| {
        let bare = format!("candidate_selector.{name}_codebook");
        MatrixSpec::new(if files.has(&bare) { bare } else { bare + ".weight" }, [vocabulary, rank])
    };
    Ok(Some(SelectorSpec {
        candidates: settings.required_size("selector_top_k", vocabulary)?,
        previous: table("predecessor"),
        next: table("successor"),
        context: ProjectionSpec::new(
            "candidate_selector.hidden_projection.weight",
            [rank, width],
            false,
        ),
    }))
}

//! Gemma 4's assistant: a chain that has no keys, and reads those of its target's last layers.

use serde_json::json;

use super::stack::{MAX_SIZE, Stack, check_width, mismatch};
use crate::{
    AttentionSpec, ChainEntry, ChainSpec, ClusterSpec, Config, DecoderSpec, DraftMethod,
    DraftingSpec, Mixer, ModelFiles, ProjectionSpec, Result, TokenTable,
};

pub(super) fn describe(files: &ModelFiles, target: &DecoderSpec) -> Result<DecoderSpec> {
    let config = files.config();
    let layers = config.section("text_config")?.unwrap_or_default();
    let layers = layers.with_defaults(json!({ "model_type": "gemma4_text" }));
    let layers =
        layers.with("num_kv_shared_layers", 0.into()).with("tie_word_embeddings", true.into());
    let Stack { mut spec, .. } = Stack::new(files, layers, target)?;
    check_width(
        config.size("backbone_hidden_size", MAX_SIZE)?.unwrap_or(target.hidden_size),
        target,
    )?;
    if spec.vocabulary != target.vocabulary {
        let (own, theirs) = (spec.vocabulary, target.vocabulary);
        return Err(mismatch(format!("it has {own} tokens, and the model {theirs}")));
    }
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            let lender = lender(attention, target);
            let lacking =
                || mismatch(format!("the model has no keys like those of its layer {index}"));
            attention.shares = Some(lender.ok_or_else(lacking)?);
        }
    }

    let (width, outer) = (spec.hidden_size, target.hidden_size);
    let entry = ProjectionSpec::new("pre_projection.weight", [width, 2 * outer], false);
    let chain = ChainSpec {
        feedback: Some(ProjectionSpec::new("post_projection.weight", [outer, width], false)),
        reads_target: true,
        clusters: clusters(config, &spec)?,
        ..ChainSpec::new(ChainEntry::Projected(entry), true)
    };
    Ok(DecoderSpec {
        family: "gemma4_assistant".into(),
        embedding: target.embedding.clone(),
        embedding_scale: target.embedding_scale,
        logit_softcap: None,
        drafting: Some(DraftingSpec {
            borrows_head: false,
            ..DraftingSpec::new(DraftMethod::Chain(chain))
        }),
        ..spec
    })
}

/// The target's last layer of the same kind that has keys, if they have the same sizes.
fn lender(own: &AttentionSpec, target: &DecoderSpec) -> Option<usize> {
    let layers =
        target.layers.iter().enumerate().filter_map(|(index, it)| Some((index, it.attention()?)));
    let (index, theirs) =
        layers.rev().find(|(_, it)| it.shares.is_none() && it.window == own.window)?;
    ((theirs.kv_heads, theirs.head_size) == (own.kv_heads, own.head_size)).then_some(index)
}

fn clusters(config: &Config, spec: &DecoderSpec) -> Result<Option<ClusterSpec>> {
    const COUNT: &str = "num_centroids";
    if config.flag("use_ordered_embeddings")? != Some(true) {
        return Ok(None);
    }
    let (len, count) = (spec.vocabulary, config.size(COUNT, spec.vocabulary)?.unwrap_or(2048));
    if !len.is_multiple_of(count) {
        return Err(config.invalid(COUNT, format!("a divisor of the vocabulary, {len}")));
    }
    Ok(Some(ClusterSpec {
        scores: ProjectionSpec::new(
            "masked_embedding.centroids.weight",
            [count, spec.hidden_size],
            false,
        ),
        kept: config.size("centroid_intermediate_top_k", count)?.unwrap_or(32),
        tokens: TokenTable {
            name: "masked_embedding.token_ordering".into(),
            len,
            is_relative: false,
        },
    }))
}

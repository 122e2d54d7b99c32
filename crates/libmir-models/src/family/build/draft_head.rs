//! A checkpoint's own head for multi-token prediction.

use super::{LAYOUTS, Layer};
use crate::family::Architecture;
use crate::{
    ChainEntry, ChainSpec, DecoderSpec, DraftMethod, DraftingSpec, Error, ModelFiles,
    ProjectionSpec, Result,
};

/// Describes the head that the files keep beside `target`. Of several it takes the first. Conversions often
/// leave it out and keep its settings, so only its tensors count, unless they are `made_up`.
pub(crate) fn draft_head(
    files: &ModelFiles,
    target: &DecoderSpec,
    made_up: bool,
) -> Result<DecoderSpec> {
    let missing = || Error::NoDraftHead { family: target.family.clone() };
    let model = Architecture::select(files.config().clone())
        .map_err(|_| missing())?
        .stored_in(&files.tensors);
    let head = model.family.draft_head.ok_or_else(missing)?;
    let index =
        target.layers.iter().rposition(|layer| layer.delta().is_none()).ok_or_else(missing)?;
    let (count, hidden_size) = (target.layers.len(), target.hidden_size);
    let place = |(decoder, _): (&str, &str)| match head.module {
        Some(module) => (format!("{module}."), 0, module.to_owned()),
        None => (decoder.into(), count, format!("{decoder}layers.{count}")),
    };
    let entry = |module: &str| format!("{module}.{}.weight", head.entry);
    let found =
        LAYOUTS.into_iter().map(place).find(|(.., module)| made_up || files.has(&entry(module)));
    let (prefix, stored_index, module) = found.ok_or_else(missing)?;

    let layer = Layer {
        model: &model,
        is_stored: &|name| files.has(name),
        prefix: &prefix,
        index,
        stored_index: Some(stored_index),
        window: None,
        hidden_size,
    };
    let norm = |name| model.norm(&format!("{module}.{name}"), hidden_size);
    let entry = ProjectionSpec::new(entry(&module), [hidden_size, 2 * hidden_size], false);
    let method = DraftMethod::Chain(ChainSpec::new(ChainEntry::Projected(entry), true));
    let (embedding, layers) = (target.embedding.clone(), vec![layer.spec()?]);
    Ok(DecoderSpec {
        embedding_norm: Some(norm(head.embedding_norm)?),
        head: target.head.clone(),
        drafting: Some(DraftingSpec {
            feature_norm: Some(norm(head.feature_norm)?),
            ..DraftingSpec::new(method)
        }),
        ..DecoderSpec::new("mtp", embedding, layers, norm(head.final_norm)?, target.max_context)
    })
}

//! Picks one of a repository's GGUF models by the tag in `OWNER/NAME:TAG`.

use libmir_models::gguf;

use super::error::{HubError, Result};
use super::names::stays_inside;
use super::shards::Names;

/// What makes another tag of a tag, as in `UD-Q4_K_M`.
const QUALIFIER: &str = "ud-";

/// The first part of the model whose path has `tag` as a word, in either case.
pub fn choose(files: &Names, tag: &str) -> Result<String> {
    let models = gguf::models(files.iter().map(String::as_str).filter(|it| stays_inside(it)));
    if models.contains(tag) {
        return Ok(tag.into());
    }
    let (qualified, plain): (Vec<_>, Vec<_>) = (models.iter().filter(|model| has_word(model, tag)))
        .partition(|model| has_word(model, &format!("{QUALIFIER}{tag}")));
    let tag = tag.into();
    match &if plain.is_empty() { qualified } else { plain }[..] {
        [] => Err(HubError::NoVariant { tag, files: Vec::from_iter(models) }),
        [only] => Ok(only.to_string()),
        several => Err(HubError::SeveralVariants {
            tag,
            files: several.iter().copied().cloned().collect(),
        }),
    }
}

/// An underscore may go before a word but does not end one, so `Q4_K` is no word of `Q4_K_M`.
fn has_word(path: &str, word: &str) -> bool {
    let (path, word) = (format!("/{path}/").to_ascii_lowercase(), word.to_ascii_lowercase());
    path.match_indices(&word).any(|(start, _)| {
        let (before, after) = (&path[..start], &path[start + word.len()..]);
        before.ends_with(['/', '-', '.', '_']) && after.starts_with(['/', '-', '.'])
    })
}

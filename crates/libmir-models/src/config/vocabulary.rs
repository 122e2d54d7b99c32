//! Counts a tokenizer's ids without building it.

use std::{collections::HashMap, path::Path};

use serde::{Deserialize, de::IgnoredAny};

use super::listed_tokens::ListedTokens;
use crate::{Result, file::read_json};

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";

#[derive(Deserialize)]
struct File {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<Added>,
}

#[derive(Deserialize)]
struct Model {
    vocab: Vocabulary,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocabulary {
    Ids(HashMap<String, usize>),
    /// A unigram model lists its tokens in order, each with a score.
    Scores(Vec<(String, IgnoredAny)>),
}

#[derive(Deserialize)]
struct Added {
    content: String,
}

/// One more than the highest id of the folder's tokenizer.
pub(crate) fn size(folder: &Path) -> Result<usize> {
    let File { model, added_tokens } = read_json(&folder.join(TOKENIZER_FILE))?;
    let mut ids = match model.vocab {
        Vocabulary::Ids(ids) => ids,
        Vocabulary::Scores(tokens) => tokens.into_iter().map(|(token, _)| token).zip(0..).collect(),
    };
    let listed = ListedTokens::read(folder)?.all.into_iter().map(|token| token.content);
    let mut next = ids.len();
    for spelling in added_tokens.into_iter().map(|token| token.content).chain(listed) {
        // The tokenizers crate gives a new token the next id, whichever its file states.
        next = next.max(*ids.entry(spelling).or_insert(next) + 1);
    }
    Ok(ids.into_values().max().map_or(0, |id| id + 1))
}

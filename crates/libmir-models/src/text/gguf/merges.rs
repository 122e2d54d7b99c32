//! The pairs of tokens that make another, best first.

use tokenizers::models::bpe::Merges;

use super::vocabulary::{Kind, Vocabulary};
use crate::{Result, gguf::Metadata};

const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";
/// Published vocabularies have about two, and no piece that is half as long.
const MAX_MERGES_PER_TOKEN: usize = 16;
const MAX_PIECE_BYTES: usize = 256;

/// Those that the file lists. One that names no token can never apply.
pub(super) fn listed(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Merges> {
    let has = |text: &str| !text.is_empty() && vocabulary.ids.contains_key(text);
    let pairs = metadata.texts(MERGES)?.filter_map(|merge| {
        let (left, right) = merge.split_once(' ')?;
        (has(left) && has(right) && has(&[left, right].concat()))
            .then(|| (left.into(), right.into()))
    });
    Ok(pairs.collect())
}

/// SentencePiece lists none. It joins whichever neighbours make the token with the highest score.
pub(super) fn scored(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Merges> {
    let (Vocabulary { tokens, ids, .. }, keys) = (vocabulary, &metadata.values);
    if metadata.numbers(SCORES)?.count() < tokens.len() {
        return Err(keys.invalid(SCORES, "a list with a number for each token"));
    }
    let pieces = tokens.iter().zip(metadata.numbers(SCORES)?).filter(|((text, kind), _)| {
        matches!(kind, Kind::Normal | Kind::Added) && text.len() <= MAX_PIECE_BYTES
    });
    let cuts = pieces.flat_map(|((text, _), score)| {
        let pairs = text.char_indices().skip(1).map(|(cut, _)| text.split_at(cut));
        let known =
            pairs.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
        known.map(move |pair| (score, pair))
    });
    let most = MAX_MERGES_PER_TOKEN * tokens.len();
    let mut cuts = Vec::from_iter(cuts.take(most + 1));
    if cuts.len() > most {
        return Err(keys.unsupported(SCORES, format!("tokens that imply up to {most} merges")));
    }
    // Of equal scores it takes the leftmost, which in a run of spaces has grown the longest.
    cuts.sort_by(|(score, (left, _)), (other_score, (other_left, _))| {
        other_score.total_cmp(score).then(other_left.len().cmp(&left.len()))
    });
    Ok(cuts.into_iter().map(|(_, (left, right))| (left.into(), right.into())).collect())
}

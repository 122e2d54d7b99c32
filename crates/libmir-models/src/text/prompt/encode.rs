//! Tokenizes a prompt whose users' spellings of control tokens start with a stand-in.

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer, Result, Token, Tokenizer};

use super::controls::Controls;
use crate::text::stand_ins::StandIns;

/// Runs the tokenizer's usual stages, and swaps the stand-ins back once the control tokens have been
/// picked out. Text is never cut at a message's edge, so merges across that edge stay as they are in
/// transformers. Nothing is put around the text: a template writes its own BOS.
pub(in crate::text) fn encode(
    tokenizer: &Tokenizer,
    controls: &Controls,
    text: &str,
    stand_ins: &StandIns,
) -> Result<Vec<u32>> {
    let added = tokenizer.get_added_vocabulary();
    let mut pieces = added.extract_and_normalize(tokenizer.get_normalizer(), text);
    pieces.normalize(|piece| {
        piece.map(|character| stand_ins.real(character));
        Ok(())
    })?;
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut pieces)?;
    }
    pieces.tokenize(|piece| tokenizer.get_model().tokenize(piece.get()))?;

    let unknown = tokenizer.get_model().tokenize(&char::MAX.to_string()).unwrap_or_default();
    let mut plain = Plain { tokenizer, controls, unknown, ids: Vec::new() };
    for (_, (start, end), tokens) in
        pieces.get_splits(OffsetReferential::Original, OffsetType::Byte)
    {
        let written = text.get(start..end).unwrap_or_default();
        tokens.iter().flatten().try_for_each(|token| plain.push(token, written))?;
    }
    Ok(plain.ids)
}

/// Gathers ids. A vocabulary of whole words, or a normalizer, can make a control token of text that
/// the template did not write. Such a token is spelled out.
struct Plain<'a> {
    tokenizer: &'a Tokenizer,
    controls: &'a Controls,
    /// What the tokenizer makes of text that it does not know.
    unknown: Vec<Token>,
    ids: Vec<u32>,
}

impl Plain<'_> {
    fn push(&mut self, token: &Token, written: &str) -> Result<()> {
        let is_forged =
            self.controls.spelling(token.id).is_some_and(|text| !written.contains(text))
                && self.unknown.iter().all(|unknown| unknown.id != token.id);
        let Some((second, _)) = token.value.char_indices().nth(1).filter(|_| is_forged) else {
            self.ids.push(token.id);
            return Ok(());
        };
        for part in [&token.value[..second], &token.value[second..]] {
            let tokens = self.tokenizer.get_model().tokenize(part)?;
            tokens.iter().try_for_each(|token| self.push(token, ""))?;
        }
        Ok(())
    }
}

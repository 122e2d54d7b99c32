use std::{fmt, panic, path::Path, sync::Arc};

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use super::{
    Detokenizer, Error, Result, Splitter,
    disguise::Disguise,
    files::TOKENIZER_FILE,
    special_tokens::{NamedTokens, SpecialTokens},
    token_bytes,
};
use crate::file::{malformed, read_json};

/// A model's own tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    named_tokens: Arc<NamedTokens>,
    /// Sorted.
    control_spellings: Arc<[String]>,
    vocabulary: usize,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and the special tokens that the files beside it name.
    ///
    /// Truncation and padding, which a file may keep from training, are turned off. Otherwise the
    /// file is followed as it is, also where transformers 5 would swap its pre-tokenizer for that
    /// of the class in `tokenizer_config.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut inner = read_tokenizer(&folder.join(TOKENIZER_FILE))?;

        let special = SpecialTokens::read(folder)?;
        let missing = special.missing_from(&inner);
        inner.add_tokens(missing).map_err(Error::tokenizer)?;

        let added = inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let mut control_spellings: Vec<_> =
            added.filter(|token| token.special).map(|token| token.content.clone()).collect();
        control_spellings.sort_unstable();
        Ok(Self {
            vocabulary: inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1),
            inner: inner.into(),
            named_tokens: special.named.into(),
            control_spellings: control_spellings.into(),
        })
    }

    /// One more than the highest id. A model's head may be wider, and its further rows must never
    /// be sampled.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The id of the token with this spelling.
    pub fn token_id(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    /// Encodes a raw prompt, with the tokens that the tokenizer puts around a text, such as BOS.
    /// The spelling of a control token gives that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, true)
    }

    /// Like [`encode`](Self::encode), with no tokens put around the text.
    pub fn encode_without_added_tokens(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    /// The text of `tokens`, without control tokens and unknown ids. Invalid bytes become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(Error::tokenizer)
    }

    /// What one token spells in the middle of a text, which may be part of a character. A control
    /// token gives its spelling, and an unknown id nothing.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>> {
        token_bytes::of(&self.inner, token).map_err(Error::tokenizer)
    }

    /// Starts to decode the tokens that continue `prompt`. For a text of its own, such as the
    /// answer in a chat, `prompt` is empty.
    pub fn detokenizer(&self, prompt: &[u32]) -> Result<Detokenizer> {
        Detokenizer::new(self.clone(), prompt)
    }

    /// Starts to decode the reply to the chat `prompt`, with its reasoning kept apart.
    pub fn splitter(&self, prompt: &[u32]) -> Result<Splitter> {
        Splitter::new(self, prompt)
    }

    /// Whether [`decode`](Self::decode) shows the token.
    pub(super) fn is_text(&self, token: u32) -> bool {
        let added = self.inner.get_added_vocabulary();
        self.inner.id_to_token(token).is_some_and(|spelling| !added.is_special_token(&spelling))
    }

    pub(super) fn named_tokens(&self) -> &NamedTokens {
        &self.named_tokens
    }

    pub(super) fn control_spellings(&self) -> &[String] {
        &self.control_spellings
    }

    /// Runs the tokenizer's usual stages, and lifts the disguise once the control tokens have been
    /// picked out. Nothing is put around the text: a template writes its own BOS.
    pub(super) fn encode_disguised(&self, text: &str, disguise: &Disguise) -> Result<Vec<u32>> {
        let inner = &self.inner;
        let mut pieces =
            inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        pieces
            .normalize(|piece| {
                piece.map(|character| disguise.reveal(character));
                Ok(())
            })
            .map_err(Error::tokenizer)?;
        if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces).map_err(Error::tokenizer)?;
        }
        pieces
            .tokenize(|piece| inner.get_model().tokenize(piece.get()))
            .map_err(Error::tokenizer)?;

        let splits = pieces.get_splits(OffsetReferential::Original, OffsetType::None);
        let tokens = splits.into_iter().filter_map(|(_, _, tokens)| tokens.as_ref()).flatten();
        Ok(tokens.map(|token| token.id).collect())
    }

    fn encode_with(&self, text: &str, add_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_tokens).map_err(Error::tokenizer)?.get_ids().to_vec())
    }
}

/// The tokenizers crate panics where a file's parts contradict each other: on some as it reads them,
/// and on others at their first use.
fn read_tokenizer(path: &Path) -> Result<tokenizers::Tokenizer> {
    let read = || {
        let mut tokenizer: tokenizers::Tokenizer = read_json(path)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::tokenizer)?;
        let trial = tokenizer.encode_fast(" ", true);
        drop(trial.and_then(|encoding| tokenizer.decode(encoding.get_ids(), true)));
        Ok(tokenizer)
    };
    panic::catch_unwind(read).map_err(|_| malformed(path, "its parts contradict each other"))?
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Tokenizer")
            .field("vocabulary", &self.vocabulary)
            .field("named_tokens", &self.named_tokens)
            .finish_non_exhaustive()
    }
}

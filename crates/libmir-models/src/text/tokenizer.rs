use std::{collections::BTreeMap, fmt, panic, path::Path, sync::Arc};

use tokenizers::AddedToken;

use super::{Error, Result, Syntax, files::TOKENIZER_FILE, gguf, token_bytes};
use crate::{
    config::listed_tokens::{ListedToken, ListedTokens},
    file::{malformed, read_json},
    gguf::{Metadata, metadata_at},
};

/// Spellings of tokens by their role, such as `eos_token`.
pub(super) type NamedTokens = BTreeMap<String, String>;

/// A model's own tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    named_tokens: Arc<NamedTokens>,
    vocabulary: usize,
    syntax: &'static Syntax,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and adds the tokens that the files beside it list. Of a
    /// [GGUF file](crate::gguf), it reads the metadata.
    ///
    /// Truncation and padding, which a file may keep from training, are turned off. Otherwise the
    /// file is followed as it is, also where transformers 5 would swap its pre-tokenizer for that
    /// of the class in `tokenizer_config.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if let Some(metadata) = metadata_at(folder)? {
            return Self::embedded(&metadata);
        }
        let mut inner = read_tokenizer(&folder.join(TOKENIZER_FILE))?;

        let listed = ListedTokens::read(folder)?;
        let added = added_tokens(listed.all, &inner);
        inner.add_tokens(added).map_err(Error::tokenizer)?;
        Ok(Self::new(inner, listed.named))
    }

    pub(super) fn embedded(metadata: &Metadata) -> Result<Self> {
        let (inner, named_tokens) = gguf::tokenizer(metadata)?;
        Ok(Self::new(inner, named_tokens))
    }

    fn new(inner: tokenizers::Tokenizer, named_tokens: NamedTokens) -> Self {
        Self {
            vocabulary: inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1),
            syntax: Syntax::choose("", |spelling| inner.token_to_id(spelling).is_some()),
            inner: inner.into(),
            named_tokens: named_tokens.into(),
        }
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

    /// Like [`decode`](Self::decode), with the spellings of control tokens.
    pub fn decode_with_controls(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(Error::tokenizer)
    }

    /// What one token spells in the middle of a text, which may be part of a character. A control
    /// token gives its spelling, and an unknown id nothing.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>> {
        token_bytes::of(&self.inner, token).map_err(Error::tokenizer)
    }

    /// How the model marks the parts of its replies.
    pub fn syntax(&self) -> &'static Syntax {
        self.syntax
    }

    pub(super) fn with_syntax(self, syntax: &'static Syntax) -> Self {
        Self { syntax, ..self }
    }

    /// The id of a token that is matched whole, before the text is cut into words.
    pub(super) fn added_token_id(&self, spelling: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(spelling).copied()
    }

    /// The spelling of a token that [`decode`](Self::decode) leaves out.
    pub(super) fn control_spelling(&self, token: u32) -> Option<&str> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token)?;
        added.special.then_some(&added.content)
    }

    /// Whether [`decode`](Self::decode) shows the token.
    pub(super) fn is_text(&self, token: u32) -> bool {
        let added = self.inner.get_added_vocabulary();
        self.inner.id_to_token(token).is_some_and(|spelling| !added.is_special_token(&spelling))
    }

    pub(super) fn named_tokens(&self) -> &NamedTokens {
        &self.named_tokens
    }

    pub(super) fn inner(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    fn encode_with(&self, text: &str, add_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_tokens).map_err(Error::tokenizer)?.get_ids().to_vec())
    }
}

/// The listed tokens, with the flags that transformers gives them.
fn added_tokens(listed: Vec<ListedToken>, tokenizer: &tokenizers::Tokenizer) -> Vec<AddedToken> {
    let stored = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
    let mut known: BTreeMap<_, _> =
        stored.map(|token| (token.content.clone(), token.clone())).collect();
    let merge = |token: ListedToken| {
        let earlier = known.remove(&token.content);
        let special = token.special || earlier.as_ref().is_some_and(|earlier| earlier.special);
        let merged = earlier.filter(|_| !token.overrides).unwrap_or_else(|| {
            AddedToken::from(&token.content, special)
                .single_word(token.single_word)
                .lstrip(token.lstrip)
                .rstrip(token.rstrip)
                .normalized(token.normalized.unwrap_or(!special))
        });
        known.entry(token.content).or_insert(merged.special(special)).clone()
    };
    listed.into_iter().map(merge).collect()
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

//! A tokenizer as llguidance sees it.

use std::fmt;
use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::constraint::{Masker, summary};
use super::reply::Outline;
use crate::text::{Result, Tokenizer};

/// It is built for the first grammar, since that takes a good part of a second. Clones share it.
#[derive(Clone)]
pub(in crate::text) struct Vocabulary {
    tokenizer: Tokenizer,
    stop_tokens: Arc<[u32]>,
    /// Sorted. Beside control tokens, these are never part of a grammar's text.
    markers: Arc<[u32]>,
    factory: Arc<OnceLock<Result<ParserFactory, String>>>,
}

impl Vocabulary {
    pub fn new(
        tokenizer: &Tokenizer,
        stop_tokens: &[u32],
        markers: impl Iterator<Item = u32>,
    ) -> Self {
        let known = stop_tokens.iter().filter(|&&token| (token as usize) < tokenizer.vocabulary());
        let stop_tokens: Arc<[u32]> = known.copied().collect();
        let mut markers: Vec<_> = markers.chain(stop_tokens.iter().copied()).collect();
        markers.sort_unstable();
        Self {
            tokenizer: tokenizer.clone(),
            stop_tokens,
            markers: markers.into(),
            factory: Arc::default(),
        }
    }

    /// The constraint of a reply that should not end before `least_tokens`.
    pub fn compile(&self, outline: &Outline, least_tokens: usize) -> Result<Masker> {
        let grammar = outline.grammar(&self.tokenizer)?;
        let factory = self.factory.get_or_init(|| self.build()).as_ref();
        let parser = factory.map_err(|cause| outline.refusal(cause))?.create_parser(grammar);
        let parser = parser.map_err(|error| outline.refusal(summary(&error.to_string())))?;
        Masker::new(parser, self.stop_tokens.clone(), self.tokenizer.vocabulary(), least_tokens)
            .map_err(|error| outline.refusal(error))
    }

    fn build(&self) -> Result<ParserFactory, String> {
        let size = self.tokenizer.vocabulary() as u32;
        let end = *self.stop_tokens.first().ok_or("the model has no token that ends an answer")?;
        let words: Vec<_> = (0..size).map(|token| self.word(token)).collect();
        let trie =
            TokTrie::from(&TokRxInfo::new(size, end), &words).with_eos_tokens(&self.stop_tokens);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }

    /// A token that is no text starts with a byte that UTF-8 never has.
    fn word(&self, token: u32) -> Vec<u8> {
        const MARK: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let bytes = self.tokenizer.token_bytes(token).unwrap_or_default();
        let is_text = self.tokenizer.is_text(token) && self.markers.binary_search(&token).is_err();
        match bytes.first() {
            None | Some(&MARK) => [&[MARK], format!("<[{token}]>").as_bytes()].concat(),
            Some(_) if is_text => bytes,
            Some(_) => [&[MARK], &bytes[..]].concat(),
        }
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Vocabulary").finish_non_exhaustive()
    }
}

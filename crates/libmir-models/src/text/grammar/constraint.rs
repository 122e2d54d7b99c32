use std::collections::VecDeque;
use std::sync::Arc;

use libmir_runtime::backend::TokenMask;
use libmir_runtime::{CallbackError, Constraint};
use llguidance::{Matcher, TokenParser};

/// Follows a grammar through an answer.
pub(in crate::text) struct Masker {
    matcher: Matcher,
    mask: TokenMask,
    stop_tokens: Arc<[u32]>,
    /// For so many more tokens, the answer ends only if the grammar allows nothing else.
    tokens_to_go: usize,
    /// The next tokens that it has looked ahead to, each with the mask after it.
    ahead: VecDeque<(u32, TokenMask)>,
}

impl Masker {
    pub(super) fn new(
        parser: TokenParser,
        stop_tokens: Arc<[u32]>,
        vocabulary: usize,
        tokens_to_go: usize,
    ) -> Result<Self, CallbackError> {
        let (matcher, mask) = (Matcher::new(Ok(parser)), TokenMask::none(vocabulary));
        let mut masker = Self { matcher, mask, stop_tokens, tokens_to_go, ahead: VecDeque::new() };
        masker.compute_mask().map(|()| masker)
    }

    fn with_matcher(&self, matcher: Matcher) -> Self {
        let (mask, stop_tokens) = (self.mask.clone(), self.stop_tokens.clone());
        Self { matcher, mask, stop_tokens, tokens_to_go: self.tokens_to_go, ahead: VecDeque::new() }
    }

    fn compute_mask(&mut self) -> Result<(), CallbackError> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
        if self.tokens_to_go > 0 {
            let mut others = allowed.clone();
            self.stop_tokens.iter().for_each(|&token| others.disallow_token(token));
            allowed = if others.is_zero() { allowed } else { others };
        }
        self.mask = resized(allowed.as_slice(), self.mask.vocabulary());
        Ok(())
    }
}

/// A copy shares nothing that it would have to wait for.
impl Clone for Masker {
    fn clone(&self) -> Self {
        self.with_matcher(self.matcher.deep_clone())
    }
}

impl Constraint for Masker {
    fn begin(&mut self, vocabulary: usize) {
        self.mask = resized(self.mask.words(), vocabulary);
    }

    fn allowed(&self) -> &TokenMask {
        &self.mask
    }

    fn advance(&mut self, token: u32) -> Result<(), CallbackError> {
        self.tokens_to_go = self.tokens_to_go.saturating_sub(1);
        self.matcher.consume_token(token).map_err(failure)?;
        if let Some((_, mask)) = self.ahead.pop_front().filter(|&(next, _)| next == token) {
            self.mask = mask;
            return Ok(());
        }
        self.ahead.clear();
        self.compute_mask()
    }

    fn look_ahead(&mut self, drafts: &[u32]) -> Option<Vec<TokenMask>> {
        // A matcher that fails stays failed, so a copy goes ahead.
        let mut scout = self.with_matcher(self.matcher.clone());
        let step = |&token: &u32| {
            (scout.mask.allows(token) && scout.advance(token).is_ok()).then(|| scout.mask.clone())
        };
        let masks: Vec<_> = drafts.iter().map_while(step).collect();
        self.ahead = drafts.iter().copied().zip(masks.iter().cloned()).collect();
        Some(masks)
    }
}

fn resized(words: &[u32], vocabulary: usize) -> TokenMask {
    let mut words = words.to_vec();
    words.resize(vocabulary.div_ceil(u32::BITS as usize), 0);
    TokenMask::from_words(words, vocabulary).unwrap_or_else(|_| TokenMask::none(vocabulary))
}

fn failure(error: impl ToString) -> CallbackError {
    summary(&error.to_string()).into()
}

/// An error of llguidance's, without the lines of the grammar that it quotes.
pub(super) fn summary(error: &str) -> String {
    let is_quoted = |line: &str| {
        line.split_once(" | ")
            .is_some_and(|(margin, _)| margin.trim().chars().all(|c| c.is_ascii_digit()))
    };
    let lines =
        error.lines().take_while(|line| !is_quoted(line) && !line.starts_with("Stack backtrace"));
    Vec::from_iter(lines.map(str::trim)).join(" ")
}

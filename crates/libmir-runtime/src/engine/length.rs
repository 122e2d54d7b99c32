//! How long a request may grow.

use super::event::FinishReason;
use super::request::{Prompt, RequestOptions, longest_span};
use crate::backend::Limits;
use crate::error::{Error, Result, check_setting};

/// Where a request ends, unless something stops it before.
#[derive(Clone, Copy)]
pub(super) struct Length {
    /// The lower of its two limits on the answer.
    pub max_tokens: Option<usize>,
    /// The table's count in its last step. The answer's last token is never fed back, so it needs no
    /// place in the cache.
    pub last_step: usize,
    /// The reason to give after that step.
    pub reason: FinishReason,
}

impl Length {
    /// Refuses a request that could not run to its end, even alone.
    pub fn new(prompt: &Prompt, options: &RequestOptions, limits: &Limits) -> Result<Self> {
        let Limits { page_size, page_count, max_context, .. } = *limits;
        let (prompt_tokens, rows) = (prompt.tokens.len(), longest_span(&prompt.spans));
        let max_tokens = max_tokens(options, prompt_tokens)?;
        let (last_step, reason) =
            match max_tokens.map(|count| prompt_tokens.saturating_add(count.max(1) - 1)) {
                Some(length) if length <= max_context => (length, FinishReason::Length),
                Some(_) => (max_context, FinishReason::Context),
                None => (limits.longest_sequence(rows).max(prompt_tokens), FinishReason::Context),
            };
        let needed = limits.pages_for(last_step, rows);
        if needed > page_count {
            let new_tokens = last_step - prompt_tokens + 1;
            return Err(Error::RequestTooLarge {
                prompt_tokens,
                new_tokens,
                needed,
                page_size,
                page_count,
            });
        }
        Ok(Self { max_tokens, last_step, reason })
    }
}

fn max_tokens(options: &RequestOptions, prompt_tokens: usize) -> Result<Option<usize>> {
    let Some(length) = options.max_length else { return Ok(options.max_tokens) };
    check_setting("max_length", length, length > prompt_tokens, "more than the prompt's tokens")?;
    Ok(Some(options.max_tokens.unwrap_or(usize::MAX).min(length - prompt_tokens)))
}

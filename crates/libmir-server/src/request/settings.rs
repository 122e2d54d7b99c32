//! How each prompt of a request is answered.

use std::num::NonZeroUsize;

use libmir_models::text::{self, RequestOverrides, TextModel};
use libmir_runtime::RequestOptions;
use libmir_runtime::backend::Bias;

pub struct Settings {
    /// For each prompt.
    pub answers: NonZeroUsize,
    pub overrides: RequestOverrides,
    pub cache_scope: [u8; 32],
    /// The length of the schemas and the grammar, by which their compiling goes.
    pub grammar_bytes: usize,
}

impl Settings {
    /// The options of each answer to a prompt.
    pub fn options(&self, prompt: &[u32], text: &TextModel) -> text::Result<Vec<RequestOptions>> {
        let all = text.requests(prompt, &self.overrides, self.answers)?.into_iter();
        Ok(all.map(|options| options.with_cache_scope(self.cache_scope)).collect())
    }

    /// The memory that the options of one answer take.
    pub fn bytes(&self) -> usize {
        let RequestOverrides { stop_strings, stop_tokens, logit_bias, .. } = &self.overrides;
        let stops: usize = stop_strings.iter().map(String::len).sum();
        stops
            + size_of_val(&stop_tokens[..])
            + logit_bias.len() * size_of::<Bias>()
            + self.grammar_bytes
    }

    /// The tokens that the client has asked each answer to have in any case.
    pub fn least_tokens(&self) -> usize {
        let RequestOverrides { min_tokens, max_tokens, ignore_eos, stop_strings, grammar, .. } =
            &self.overrides;
        let least = max_tokens.filter(|_| *ignore_eos).or(*min_tokens);
        least.filter(|_| stop_strings.is_empty() && grammar.is_none()).unwrap_or(0)
    }
}

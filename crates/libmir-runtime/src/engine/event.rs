use rustc_hash::FxHashMap;

use super::RequestId;
use crate::backend::LogProbabilities;
use crate::error::Result;

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose this stop token.
    Stop(u32),
    /// The text reached the stop string of this index.
    StopString(usize),
    /// The answer reached [`max_tokens`](super::RequestOptions::max_tokens).
    Length,
    /// The sequence fills the context, or the whole KV pool.
    Context,
    /// The request was cancelled.
    Cancelled,
}

/// A request's token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens of the prompt.
    pub prompt_tokens: usize,
    /// Those of them that came from the prefix cache or from a fork's source.
    pub cached_tokens: usize,
    /// Tokens of the answer. A stop token is not one.
    pub generated_tokens: usize,
}

/// News of one request. Each request has any number of tokens, and then ends exactly once.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The answer has grown.
    #[non_exhaustive]
    Token {
        /// The request.
        request: RequestId,
        /// The new token.
        token: u32,
        /// The text that is now certain. What may begin a stop string is held back.
        text: String,
        /// Present if the request asked for them.
        log_probabilities: Option<LogProbabilities>,
    },
    /// The request is over.
    #[non_exhaustive]
    Finished {
        /// The request.
        request: RequestId,
        /// The text that was still held back.
        text: String,
        /// Why it ended, or the error that ended this request alone.
        outcome: Result<FinishReason>,
        /// Its token counts.
        usage: Usage,
    },
}

impl Event {
    /// The request that it is about.
    pub fn request(&self) -> RequestId {
        let (Self::Token { request, .. } | Self::Finished { request, .. }) = self;
        *request
    }
}

/// The events of one request, gathered.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer {
    /// The request.
    pub request: RequestId,
    /// The generated tokens, with those that spell a stop string.
    pub tokens: Vec<u32>,
    /// Their text, cut before a stop string. Empty without a decoder.
    pub text: String,
    /// One for each token, if the request asked for them.
    pub log_probabilities: Vec<LogProbabilities>,
    /// Why it ended, or the error that ended it.
    pub outcome: Result<FinishReason>,
    /// Its token counts.
    pub usage: Usage,
}

#[derive(Debug, Default)]
struct Draft {
    tokens: Vec<u32>,
    text: String,
    log_probabilities: Vec<LogProbabilities>,
}

/// Gathers events into [`Answer`]s, for a caller that does not stream.
#[derive(Debug, Default)]
pub struct AnswerCollector {
    drafts: FxHashMap<RequestId, Draft>,
}

impl AnswerCollector {
    /// A collector that has seen no event.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next event, and returns the answer that it completes.
    pub fn push(&mut self, event: Event) -> Option<Answer> {
        match event {
            Event::Token { request, token, text, log_probabilities } => {
                let draft = self.drafts.entry(request).or_default();
                draft.tokens.push(token);
                draft.text.push_str(&text);
                draft.log_probabilities.extend(log_probabilities);
                None
            }
            Event::Finished { request, text: rest, outcome, usage } => {
                let Draft { tokens, text, log_probabilities } =
                    self.drafts.remove(&request).unwrap_or_default();
                let text = text + &rest;
                Some(Answer { request, tokens, text, log_probabilities, outcome, usage })
            }
        }
    }
}

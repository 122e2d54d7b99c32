use rustc_hash::FxHashMap;

use crate::RequestId;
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
    /// The answer has its [`max_calls`](super::RequestOptions::max_calls).
    Calls,
    /// The answer reached [`max_tokens`](super::RequestOptions::max_tokens).
    Length,
    /// The sequence fills the context, or the whole KV pool.
    Context,
    /// The request was cancelled.
    Cancelled,
}

impl FinishReason {
    /// Whether the answer would have gone on.
    pub fn is_cut_off(self) -> bool {
        matches!(self, Self::Length | Self::Context | Self::Cancelled)
    }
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
    /// Those of them that spell its reasoning.
    pub reasoning_tokens: usize,
    /// Drafts that steps verified.
    pub drafts: usize,
    /// Those that they confirmed, each of which spared the request a step.
    pub accepted_drafts: usize,
}

/// The rows that a request asked for beside its tokens, in the order of their positions. Those that are
/// reported never come from the prefix cache.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// Rows of the model's hidden size, after its final norm.
    pub hidden_states: Vec<f32>,
    /// Rows of the model's vocabulary: its own logits, with no bias, penalty or mask.
    pub logits: Vec<f32>,
    /// One for each token of the prompt after its first.
    pub prompt_log_probabilities: Vec<LogProbabilities>,
}

/// The next bit of a reply, by what it is for. An event holds none that is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delta {
    /// Text for the user.
    Answer(String),
    /// Text that the model writes for itself.
    Reasoning(String),
    /// A call of the tool with this name begins.
    Call(String),
    /// More of the JSON object that holds the last call's arguments.
    Arguments(String),
    /// Those arguments are whole. A call that is cut off or garbled has no end.
    CallEnd,
    /// The spelling of a control token or a marker. It is no part of any text, but a stop string
    /// may spell it.
    Control(String),
}

impl Delta {
    /// The text for the user among `deltas`.
    pub fn answer_in(deltas: &[Self]) -> String {
        let answers = deltas.iter().filter_map(|delta| match delta {
            Self::Answer(text) => Some(text.as_str()),
            _ => None,
        });
        answers.collect()
    }

    /// The reasoning among `deltas`.
    pub fn reasoning_in(deltas: &[Self]) -> String {
        let thoughts = deltas.iter().filter_map(|delta| match delta {
            Self::Reasoning(text) => Some(text.as_str()),
            _ => None,
        });
        thoughts.collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        use Delta::{Answer, Arguments, Control, Reasoning};
        matches!(self, Answer(text) | Reasoning(text) | Arguments(text) | Control(text) if text.is_empty())
    }
}

/// A model's call of a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name, as the model wrote it.
    pub name: String,
    /// The text of a JSON object, or the start of one.
    pub arguments: String,
    /// Whether the arguments are whole.
    pub is_complete: bool,
}

impl ToolCall {
    /// Adds to a reply's `calls` what `deltas` say of them.
    pub fn gather(calls: &mut Vec<Self>, deltas: &[Delta]) {
        for delta in deltas {
            match (delta, calls.last_mut()) {
                (Delta::Call(name), _) => {
                    calls.push(Self { name: name.clone(), ..Self::default() })
                }
                (Delta::Arguments(text), Some(call)) => call.arguments += text,
                (Delta::CallEnd, Some(call)) => call.is_complete = true,
                _ => {}
            }
        }
    }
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
        /// The answer's text that is now certain. What may begin a stop string is held back.
        text: String,
        /// That text, and all else that the reply has gained.
        deltas: Vec<Delta>,
        /// Present if the request asked for them.
        log_probabilities: Option<LogProbabilities>,
    },
    /// More positions have run. It comes before the token that is chosen after them.
    #[non_exhaustive]
    Report {
        /// The request.
        request: RequestId,
        /// The rows that follow those of its earlier reports.
        report: Report,
    },
    /// The request is over.
    #[non_exhaustive]
    Finished {
        /// The request.
        request: RequestId,
        /// The answer's text that was still held back.
        text: String,
        /// That text, and all else that was held back.
        deltas: Vec<Delta>,
        /// Why it ended, or the error that ended this request alone.
        outcome: Result<FinishReason>,
        /// Its token counts.
        usage: Usage,
        /// Those of the stop token that ended it, if the request asked for them.
        log_probabilities: Option<LogProbabilities>,
    },
}

impl Event {
    /// The request that it is about.
    pub fn request(&self) -> RequestId {
        let (Self::Token { request, .. }
        | Self::Report { request, .. }
        | Self::Finished { request, .. }) = self;
        *request
    }

    /// What it adds to the reply.
    pub fn deltas(&self) -> &[Delta] {
        match self {
            Self::Token { deltas, .. } | Self::Finished { deltas, .. } => deltas,
            Self::Report { .. } => &[],
        }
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
    /// Their text for the user, cut before a stop string. Empty without a decoder.
    pub text: String,
    /// The reasoning that the decoder told apart from it.
    pub reasoning: String,
    /// The calls of tools that the decoder found.
    pub calls: Vec<ToolCall>,
    /// One for each token, if the request asked for them.
    pub log_probabilities: Vec<LogProbabilities>,
    /// All the rows that it asked for.
    pub report: Report,
    /// Why it ended, or the error that ended it.
    pub outcome: Result<FinishReason>,
    /// Its token counts.
    pub usage: Usage,
}

impl Answer {
    /// The text for the user, or the error that ended the request.
    pub fn into_text(self) -> Result<String> {
        self.outcome.map(|_| self.text)
    }
}

#[derive(Debug, Default)]
struct Partial {
    tokens: Vec<u32>,
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    log_probabilities: Vec<LogProbabilities>,
    report: Report,
}

/// Gathers events into [`Answer`]s, for a caller that does not stream.
#[derive(Debug, Default)]
pub struct AnswerCollector {
    unfinished: FxHashMap<RequestId, Partial>,
}

impl AnswerCollector {
    /// A collector that has seen no event.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next event, and returns the answer that it completes.
    pub fn push(&mut self, event: Event) -> Option<Answer> {
        match event {
            Event::Token { request, token, text, deltas, log_probabilities } => {
                let partial = self.unfinished.entry(request).or_default();
                partial.tokens.push(token);
                partial.text.push_str(&text);
                partial.reasoning.push_str(&Delta::reasoning_in(&deltas));
                ToolCall::gather(&mut partial.calls, &deltas);
                partial.log_probabilities.extend(log_probabilities);
                None
            }
            Event::Report { request, report } => {
                let all = &mut self.unfinished.entry(request).or_default().report;
                all.hidden_states.extend(report.hidden_states);
                all.logits.extend(report.logits);
                all.prompt_log_probabilities.extend(report.prompt_log_probabilities);
                None
            }
            Event::Finished { request, text: rest, deltas, outcome, usage, .. } => {
                let Partial { tokens, text, reasoning, mut calls, log_probabilities, report } =
                    self.unfinished.remove(&request).unwrap_or_default();
                let text = text + &rest;
                let reasoning = reasoning + &Delta::reasoning_in(&deltas);
                ToolCall::gather(&mut calls, &deltas);
                Some(Answer {
                    request,
                    tokens,
                    text,
                    reasoning,
                    calls,
                    log_probabilities,
                    report,
                    outcome,
                    usage,
                })
            }
        }
    }
}

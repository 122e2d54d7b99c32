//! One answer of a chat completion or a completion.

use std::mem::{replace, take};
use std::sync::Arc;

use libmir_models::text::Tokenizer;
use libmir_runtime::{Delta, Event, FinishReason};
use serde::Serialize;

use super::pieces::{self, Pieces};
use super::reply::new_id;
use super::scores::{self, Scored};
use crate::admission::Sent;
use crate::error::{Error, Result};
use crate::request::{Endpoint, Format};

/// All but its log-probabilities.
#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Message(Message),
    Delta(Message),
}

/// Clients disagree on the name of the reasoning, so it has both.
#[derive(Serialize)]
struct Message {
    #[serde(flatten)]
    start: Option<Start>,
    content: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

#[derive(Serialize)]
struct Start {
    role: &'static str,
    refusal: (),
}

/// A client joins all that a call's chunks repeat, so only the first has its id and its name.
#[derive(Default, Serialize)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

/// The part of an answer that has not been sent.
#[derive(Default)]
pub struct Draft {
    index: usize,
    prompt: Arc<[u32]>,
    text: String,
    reasoning: String,
    calls: Vec<Call>,
    tokens: Vec<u32>,
    scored: Vec<Scored>,
    finish_reason: Option<&'static str>,
    /// Whether any of it has been sent.
    pub has_begun: bool,
    calls_so_far: usize,
    /// The characters of the scored tokens that have been sent.
    offset: usize,
}

impl Draft {
    pub fn new(index: usize, prompt: &Sent, format: &Format) -> Self {
        // Nothing comes before a prompt's first token, so it has no figures.
        let first =
            prompt.tokens.first().filter(|_| format.echoes_prompt).map(|&token| (token, None));
        let (text, scored) = (prompt.text.to_string(), Vec::from_iter(first));
        Self { index, prompt: prompt.tokens.clone(), text, scored, ..Self::default() }
    }

    pub fn add(&mut self, event: Event, format: &Format) -> Result<()> {
        event.deltas().iter().for_each(|delta| self.add_delta(delta, format.is_streamed));
        match event {
            Event::Token { token, log_probabilities, .. } => {
                self.tokens.extend(format.lists_ids.then_some(token));
                self.scored.extend(log_probabilities.map(|figures| (token, Some(figures))));
            }
            Event::Report { report, .. } => {
                let tokens = self.prompt[self.scored.len()..].iter().copied();
                self.scored
                    .extend(tokens.zip(report.prompt_log_probabilities.into_iter().map(Some)));
            }
            Event::Finished { outcome, log_probabilities, .. } => {
                let reason = outcome.map_err(Error::of_answer)?;
                // A client that scores a prompt asks for one token, and drops the last figure unseen.
                if let (FinishReason::Stop(token), true) = (reason, format.echoes_prompt) {
                    self.scored.push((token, log_probabilities));
                }
                self.finish_reason = Some(match self.calls_so_far {
                    _ if reason.is_cut_off() => "length",
                    0 => "stop",
                    _ => "tool_calls",
                });
            }
            _ => {}
        }
        Ok(())
    }

    pub fn take(&mut self, format: &Format, tokenizer: &Tokenizer) -> Pieces {
        let (scored, is_chat) = (take(&mut self.scored), format.endpoint == Endpoint::Chat);
        let logprobs = match format.top_tokens {
            None => pieces::value(Ok(())),
            Some(_) if is_chat => scores::for_chat(scored, tokenizer),
            Some(_) => scores::for_text(scored, tokenizer, &mut self.offset)
                .unwrap_or_else(|error| pieces::value(Err::<(), _>(error))),
        };
        let is_first = !replace(&mut self.has_begun, true);
        let content = match (is_chat, format.is_streamed) {
            (true, true) => Content::Delta(self.take_message(is_first, true)),
            (true, false) => Content::Message(self.take_message(is_first, false)),
            (false, _) => Content::Text(take(&mut self.text)),
        };
        let choice = Choice {
            index: self.index,
            content,
            finish_reason: self.finish_reason,
            prompt_token_ids: (format.lists_ids && is_first && !is_chat).then_some(&self.prompt),
            token_ids: format.lists_ids.then(|| take(&mut self.tokens)),
        };
        pieces::object(&choice, [("logprobs", logprobs)])
    }

    fn add_delta(&mut self, delta: &Delta, is_streamed: bool) {
        match delta {
            Delta::Answer(text) => self.text += text,
            Delta::Reasoning(text) => self.reasoning += text,
            Delta::Call(name) => {
                let function = Function { name: Some(name.clone()), arguments: String::new() };
                let index = is_streamed.then_some(self.calls_so_far);
                self.calls.push(Call {
                    index,
                    id: Some(new_id("call_")),
                    kind: Some("function"),
                    function,
                });
                self.calls_so_far += 1;
            }
            Delta::Arguments(text) => {
                if self.calls.is_empty() {
                    self.calls
                        .push(Call { index: self.calls_so_far.checked_sub(1), ..Call::default() });
                }
                let last = self.calls.len() - 1;
                self.calls[last].function.arguments += text;
            }
            _ => {}
        }
    }

    fn take_message(&mut self, is_first: bool, is_streamed: bool) -> Message {
        let has_content = is_streamed || self.calls.is_empty() || !self.text.is_empty();
        Message {
            start: is_first.then_some(Start { role: "assistant", refusal: () }),
            content: has_content.then(|| take(&mut self.text)),
            reasoning: self.reasoning.clone(),
            reasoning_content: take(&mut self.reasoning),
            tool_calls: take(&mut self.calls),
        }
    }
}

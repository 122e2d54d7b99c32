//! One answer of a response.

use std::mem::{replace, take};

use libmir_models::text::Tokenizer;
use libmir_runtime::{Delta, Event, FinishReason};
use serde::Serialize;

use super::pieces::{self, Pieces};
use super::scores::{self, Scored};
use crate::error::{Error, Result};
use crate::request::{Endpoint, Format};

/// All but its log-probabilities.
#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    content: Content,
    finish_reason: Option<&'static str>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
}

/// The part of an answer that has not been sent.
#[derive(Default)]
pub struct Draft {
    index: usize,
    text: String,
    reasoning: String,
    scored: Vec<Scored>,
    finish_reason: Option<&'static str>,
    /// Whether a message has named its role.
    pub has_begun: bool,
    /// The characters of the scored tokens that have been sent.
    offset: usize,
}

impl Draft {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn add(&mut self, event: Event) -> Result<()> {
        for delta in event.deltas() {
            match delta {
                Delta::Answer(text) => self.text += text,
                Delta::Reasoning(text) => self.reasoning += text,
                _ => {}
            }
        }
        match event {
            Event::Token { token, log_probabilities, .. } => {
                self.scored.extend(log_probabilities.map(|figures| (token, figures)));
            }
            Event::Finished { outcome, .. } => {
                self.finish_reason = Some(match outcome.map_err(Error::internal)? {
                    FinishReason::Stop(_) | FinishReason::StopString(_) => "stop",
                    _ => "length",
                });
            }
            _ => {}
        }
        Ok(())
    }

    pub fn take(&mut self, format: Format, tokenizer: &Tokenizer) -> Pieces {
        let scored = take(&mut self.scored);
        let logprobs = match format.endpoint {
            _ if format.top_tokens.is_none() => pieces::value(Ok(())),
            Endpoint::Chat => scores::for_chat(scored, tokenizer),
            Endpoint::Text => scores::for_text(scored, tokenizer, &mut self.offset)
                .unwrap_or_else(|error| pieces::value(Err::<(), _>(error))),
        };
        let content = match format.endpoint {
            Endpoint::Chat if format.is_streamed => Content::Delta(self.take_message()),
            Endpoint::Chat => Content::Message(self.take_message()),
            Endpoint::Text => Content::Text(take(&mut self.text)),
        };
        let choice = Choice { index: self.index, content, finish_reason: self.finish_reason };
        pieces::object(&choice, [("logprobs", logprobs)])
    }

    fn take_message(&mut self) -> Message {
        Message {
            role: (!replace(&mut self.has_begun, true)).then_some("assistant"),
            content: take(&mut self.text),
            reasoning: self.reasoning.clone(),
            reasoning_content: take(&mut self.reasoning),
        }
    }
}

//! One answer of a response.

use std::mem::{replace, take};

use libmir_models::text::Tokenizer;
use libmir_runtime::backend::LogProbabilities;
use libmir_runtime::{Event, FinishReason};
use serde::Serialize;

use super::scores::Scores;
use crate::error::{Error, Result};
use crate::request::{Endpoint, Format};

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Scores>,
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
    scored: Vec<(u32, LogProbabilities)>,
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

    pub fn add(&mut self, reasoning: &str, event: Event) -> Result<()> {
        self.reasoning += reasoning;
        match event {
            Event::Token { token, text, log_probabilities, .. } => {
                self.text += &text;
                self.scored.extend(log_probabilities.map(|figures| (token, figures)));
            }
            Event::Finished { text, outcome, .. } => {
                self.text += &text;
                self.finish_reason = Some(match outcome.map_err(Error::internal)? {
                    FinishReason::Stop(_) | FinishReason::StopString(_) => "stop",
                    _ => "length",
                });
            }
            _ => {}
        }
        Ok(())
    }

    pub fn take(&mut self, format: Format, tokenizer: &Tokenizer) -> Result<Choice> {
        let scored = take(&mut self.scored);
        let logprobs = format.has_log_probabilities.then(|| match format.endpoint {
            Endpoint::Chat => Scores::for_chat(&scored, tokenizer),
            Endpoint::Text => Scores::for_text(&scored, tokenizer, &mut self.offset),
        });
        let content = match format.endpoint {
            Endpoint::Chat if format.is_streamed => Content::Delta(self.take_message()),
            Endpoint::Chat => Content::Message(self.take_message()),
            Endpoint::Text => Content::Text(take(&mut self.text)),
        };
        let logprobs = logprobs.transpose().map_err(Error::internal)?;
        Ok(Choice { index: self.index, content, logprobs, finish_reason: self.finish_reason })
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

//! Writes a line of JSON for each prompt, in the order of the prompts.

use std::collections::BTreeMap;

use anyhow::{Error, Result, bail};
use indicatif::ProgressBar;
use libmir_runtime::backend::{LogProbabilities, TokenLogProbability};
use libmir_runtime::{Answer, ToolCall};
use serde::Serialize;
use serde_json::{Value, json};

use super::lines::Label;
use crate::terminal::{one_line, print, progress_bar};

#[derive(Serialize)]
struct Labelled {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
    #[serde(flatten)]
    line: Line,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Line {
    Answer {
        text: String,
        tokens: Vec<u32>,
        finish_reason: &'static str,
        #[serde(skip_serializing_if = "String::is_empty")]
        reasoning: String,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<Vec<Position>>,
    },
    Failure {
        error: String,
    },
}

/// One token of an answer, and the model's best tokens in its place.
#[derive(Serialize)]
struct Position {
    #[serde(flatten)]
    chosen: Scored,
    top: Vec<Scored>,
}

#[derive(Serialize)]
struct Scored {
    token: u32,
    logprob: f32,
}

impl Position {
    fn new((&token, figures): (&u32, LogProbabilities)) -> Self {
        let scored =
            |best: TokenLogProbability| Scored { token: best.token, logprob: best.log_probability };
        let top = figures.top.into_iter().map(scored).collect();
        Self { chosen: Scored { token, logprob: figures.chosen }, top }
    }
}

pub struct Output {
    labels: Vec<Label>,
    has_logprobs: bool,
    /// Lines that wait for an earlier one, by index.
    early: BTreeMap<usize, Line>,
    written: usize,
    generated: usize,
    failures: usize,
    first_failure: Option<String>,
    bar: ProgressBar,
}

impl Output {
    pub fn new(labels: Vec<Label>, has_logprobs: bool) -> Self {
        let bar = progress_bar("answering", "{pos}/{len}");
        bar.set_length(labels.len() as u64);
        Self {
            labels,
            has_logprobs,
            early: BTreeMap::new(),
            written: 0,
            generated: 0,
            failures: 0,
            first_failure: None,
            bar,
        }
    }

    pub fn answer(&mut self, index: usize, answer: Answer) -> Result<()> {
        let Answer { text, reasoning, calls, tokens, log_probabilities, outcome, .. } = answer;
        let finish_reason = match outcome {
            Ok(reason) if reason.is_cut_off() => "length",
            Ok(_) if calls.is_empty() => "stop",
            Ok(_) => "tool_calls",
            Err(error) => return self.refuse(index, &error.into()),
        };
        self.generated += tokens.len();
        let positions = tokens.iter().zip(log_probabilities).map(Position::new);
        let logprobs = self.has_logprobs.then(|| positions.collect());
        let call = |call: ToolCall| json!({"type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        let tool_calls = calls.into_iter().map(call).collect();
        self.put(
            index,
            Line::Answer { text, tokens, finish_reason, reasoning, tool_calls, logprobs },
        )
    }

    pub fn refuse(&mut self, index: usize, error: &Error) -> Result<()> {
        self.put(index, Line::Failure { error: one_line(&format!("{error:#}")) })
    }

    /// The number of generated tokens, unless a prompt failed.
    pub fn finish(self) -> Result<usize> {
        if let Some(first) = self.first_failure {
            bail!("{} of {} prompts failed, the first on {first}", self.failures, self.written);
        }
        Ok(self.generated)
    }

    fn put(&mut self, index: usize, line: Line) -> Result<()> {
        self.bar.inc(1);
        self.early.insert(index, line);
        while let Some(line) = self.early.remove(&self.written) {
            let Label { number, id } = &mut self.labels[self.written];
            if let Line::Failure { error } = &line {
                self.first_failure.get_or_insert_with(|| format!("line {number}: {error}"));
                self.failures += 1;
            }
            let json = serde_json::to_string(&Labelled { id: id.take(), line })?;
            self.bar.suspend(|| print(json + "\n"))?;
            self.written += 1;
        }
        Ok(())
    }
}

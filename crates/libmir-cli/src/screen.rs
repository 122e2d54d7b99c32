//! Shows a reply as it arrives, with the model's reasoning kept apart on standard error.

use std::io::{IsTerminal, stderr};

use anyhow::Result;
use libmir_runtime::{Delta, FinishReason};

use crate::terminal::{aside, note, print};

#[derive(Default)]
pub struct Screen {
    in_reasoning: bool,
}

impl Screen {
    pub fn show(&mut self, delta: &Delta) -> Result<()> {
        match delta {
            Delta::Answer(text) => return self.answer(text),
            Delta::Reasoning(text) if stderr().is_terminal() => {
                aside(format_args!("\x1b[2m{text}\x1b[0m"))
            }
            Delta::Reasoning(text) => aside(text),
            _ => return Ok(()),
        }
        self.in_reasoning = true;
        Ok(())
    }

    /// Ends the reply's last line, and says so if it was cut off.
    pub fn end(mut self, reason: Option<FinishReason>) -> Result<()> {
        let ended = self.answer("\n");
        match reason {
            Some(FinishReason::Length) => {
                note("the answer was cut off at its limit: see --max-tokens")
            }
            Some(FinishReason::Context) => {
                note("the answer was cut off: the model's context is full")
            }
            _ => {}
        }
        ended
    }

    fn answer(&mut self, text: &str) -> Result<()> {
        if std::mem::take(&mut self.in_reasoning) {
            aside("\n");
        }
        print(text)
    }
}

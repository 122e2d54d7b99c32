//! Shows an answer as it arrives, with the model's reasoning kept apart.

use anyhow::Result;
use libmir_models::text::{Detokenizer, Tokenizer};

use crate::terminal::{aside, print};

const REASONING_START: &str = "<think>";
const REASONING_END: &str = "</think>";

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Reasoning,
    /// The blank lines between the reasoning and the answer.
    Gap,
    Answer,
}

pub struct Answer {
    detokenizer: Detokenizer,
    /// The tokens that start and end reasoning, in a chat with a model that has them.
    markers: Option<(u32, u32)>,
    part: Part,
}

impl Answer {
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], raw: bool) -> Result<Self> {
        let markers = tokenizer.token_id(REASONING_START).zip(tokenizer.token_id(REASONING_END));
        let markers = markers.filter(|_| !raw);
        let mut part = Part::Answer;
        // Some templates open the reasoning themselves.
        if let Some(at) = markers.and_then(|(start, _)| prompt.iter().rposition(|&t| t == start))
            && tokenizer.decode(&prompt[at + 1..])?.trim().is_empty()
        {
            part = Part::Reasoning;
        }
        let detokenizer = tokenizer.detokenizer(if raw { prompt } else { &[] })?;
        Ok(Self { detokenizer, markers, part })
    }

    pub fn push(&mut self, token: u32) -> Result<()> {
        match self.markers {
            Some((start, _)) if token == start => self.part = Part::Reasoning,
            Some((_, end)) if token == end => self.end_reasoning(),
            _ => {
                let text = self.detokenizer.push(token)?;
                self.show(&text)?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.show(&self.detokenizer.clone().finish()?)?;
        self.end_reasoning();
        print("\n")
    }

    fn end_reasoning(&mut self) {
        if self.part == Part::Reasoning {
            aside("\n");
            self.part = Part::Gap;
        }
    }

    fn show(&mut self, text: &str) -> Result<()> {
        match self.part {
            Part::Reasoning => aside(text),
            Part::Gap if text.trim_start().is_empty() => {}
            Part::Gap => {
                self.part = Part::Answer;
                print(text.trim_start())?;
            }
            Part::Answer => print(text)?,
        }
        Ok(())
    }
}

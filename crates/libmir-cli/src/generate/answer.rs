//! Shows an answer as it arrives, with the model's reasoning kept apart.

use anyhow::Result;
use libmir_models::text::{Part, Piece, Splitter, Tokenizer};

use crate::terminal::{aside, print};

pub struct Answer {
    splitter: Splitter,
    screen: Screen,
}

impl Answer {
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], raw: bool) -> Result<Self> {
        let splitter =
            if raw { tokenizer.detokenizer(prompt)?.into() } else { tokenizer.splitter(prompt)? };
        Ok(Self { splitter, screen: Screen { in_reasoning: false } })
    }

    pub fn push(&mut self, token: u32) -> Result<()> {
        self.screen.show(self.splitter.push(token)?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.screen.show(self.splitter.finish()?)?;
        self.screen.print("\n")
    }
}

struct Screen {
    in_reasoning: bool,
}

impl Screen {
    fn show(&mut self, piece: Option<Piece>) -> Result<()> {
        match piece {
            Some(Piece { part: Part::Answer, text, .. }) => self.print(&text)?,
            Some(Piece { text, .. }) => {
                self.in_reasoning = true;
                aside(text);
            }
            None => {}
        }
        Ok(())
    }

    fn print(&mut self, text: &str) -> Result<()> {
        if std::mem::take(&mut self.in_reasoning) {
            aside("\n");
        }
        print(text)
    }
}

//! Gives the engine a reply's answer, and sets its reasoning aside. So a stop string counts only in
//! the answer.

use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::Result;
use libmir_models::text::{Part, Piece, Splitter, Tokenizer};
use libmir_runtime::{CallbackError, TextDecoder};

use super::prompt::Prompt;

pub struct ReplyDecoder {
    splitter: Splitter,
    reasoning: Sender<String>,
}

/// What a [`ReplyDecoder`] sets aside.
pub struct Reasoning(Receiver<String>);

impl Reasoning {
    /// All that has arrived since the last call.
    pub fn take(&self) -> String {
        self.0.try_iter().collect()
    }
}

pub fn decoder(tokenizer: &Tokenizer, prompt: &Prompt) -> Result<(ReplyDecoder, Reasoning)> {
    let Prompt { tokens, is_raw } = prompt;
    let splitter =
        if *is_raw { tokenizer.detokenizer(tokens)?.into() } else { tokenizer.splitter(tokens)? };
    let (sender, receiver) = mpsc::channel();
    Ok((ReplyDecoder { splitter, reasoning: sender }, Reasoning(receiver)))
}

impl TextDecoder for ReplyDecoder {
    fn push(&mut self, token: u32) -> Result<String, CallbackError> {
        answer(self.splitter.push(token)?, &self.reasoning)
    }

    fn finish(self: Box<Self>) -> Result<String, CallbackError> {
        answer(self.splitter.finish()?, &self.reasoning)
    }
}

fn answer(piece: Option<Piece>, reasoning: &Sender<String>) -> Result<String, CallbackError> {
    match piece {
        Some(Piece { part: Part::Answer, text, .. }) => return Ok(text),
        Some(Piece { text, .. }) => reasoning.send(text)?,
        None => {}
    }
    Ok(String::new())
}

use std::sync::mpsc::{self, Receiver, Sender};

use libmir_runtime::{CallbackError, TextDecoder};

use super::{Part, Piece, Splitter};

/// Gives an engine the answer of a reply, and sets its [`Reasoning`] aside. So a stop string counts
/// only in the answer. [`Splitter::into_decoder`] makes one.
#[derive(Debug)]
pub struct ReplyDecoder {
    splitter: Splitter,
    reasoning: Sender<String>,
}

/// What a [`ReplyDecoder`] sets aside. Drop it if the reasoning is not wanted.
#[derive(Debug)]
pub struct Reasoning(Receiver<String>);

impl Reasoning {
    /// All that has arrived since the last call.
    pub fn take(&self) -> String {
        self.0.try_iter().collect()
    }
}

impl Splitter {
    /// The decoder of an engine's request, and the place where its reasoning arrives.
    pub fn into_decoder(self) -> (ReplyDecoder, Reasoning) {
        let (sender, receiver) = mpsc::channel();
        (ReplyDecoder { splitter: self, reasoning: sender }, Reasoning(receiver))
    }
}

impl TextDecoder for ReplyDecoder {
    fn push(&mut self, token: u32) -> Result<String, CallbackError> {
        Ok(answer(self.splitter.push(token)?, &self.reasoning))
    }

    fn finish(self: Box<Self>) -> Result<String, CallbackError> {
        Ok(answer(self.splitter.finish()?, &self.reasoning))
    }
}

fn answer(piece: Option<Piece>, reasoning: &Sender<String>) -> String {
    match piece {
        Some(Piece { part: Part::Answer, text }) => return text,
        Some(Piece { text, .. }) => drop(reasoning.send(text)),
        None => {}
    }
    String::new()
}

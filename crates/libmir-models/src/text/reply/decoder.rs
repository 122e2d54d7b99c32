use std::sync::mpsc::{self, Receiver, Sender};

use libmir_runtime::{CallbackError, Delta, TextDecoder};

use super::splitter::Splitter;

/// A [`Splitter`] that also sends a copy of its reasoning to a [`Reasoning`], for a caller who reads
/// only the answer's text. An engine's events carry the reasoning either way.
#[derive(Debug)]
pub struct ReplyDecoder {
    splitter: Splitter,
    reasoning: Sender<String>,
}

/// Where a [`ReplyDecoder`]'s reasoning arrives. Drop it if that is not wanted.
#[derive(Debug)]
pub struct Reasoning(Receiver<String>);

impl Reasoning {
    /// All that has arrived since the last call.
    pub fn take(&self) -> String {
        self.0.try_iter().collect()
    }
}

impl Splitter {
    /// A decoder, and the place where a copy of its reasoning arrives.
    pub fn into_decoder(self) -> (ReplyDecoder, Reasoning) {
        let (sender, receiver) = mpsc::channel();
        (ReplyDecoder { splitter: self, reasoning: sender }, Reasoning(receiver))
    }
}

impl TextDecoder for ReplyDecoder {
    fn push(&mut self, token: u32) -> Result<String, CallbackError> {
        Ok(Delta::answer_in(&self.push_deltas(token)?))
    }

    fn finish(self: Box<Self>) -> Result<String, CallbackError> {
        Ok(Delta::answer_in(&self.finish_deltas()?))
    }

    fn push_deltas(&mut self, token: u32) -> Result<Vec<Delta>, CallbackError> {
        Ok(copied(self.splitter.push_deltas(token)?, &self.reasoning))
    }

    fn finish_deltas(self: Box<Self>) -> Result<Vec<Delta>, CallbackError> {
        Ok(copied(Box::new(self.splitter).finish_deltas()?, &self.reasoning))
    }
}

fn copied(deltas: Vec<Delta>, reasoning: &Sender<String>) -> Vec<Delta> {
    drop(reasoning.send(Delta::reasoning_in(&deltas)));
    deltas
}

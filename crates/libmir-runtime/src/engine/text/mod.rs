//! Turns an answer's tokens into the text of its events.

mod pattern;
mod stop_strings;

use std::mem::take;
use std::num::NonZeroUsize;

use self::stop_strings::StopStrings;
pub(super) use self::stop_strings::check_stop_strings;
use super::callback::guard;
use super::event::{Delta, Event, FinishReason, Usage};
use crate::RequestId;
use crate::backend::LogProbabilities;
use crate::error::{CallbackError, Error, Result};

/// What errors call a [`TextDecoder`].
const DECODER: &str = "text decoder";

/// Turns one answer's tokens into text as they arrive. An error fails that request alone.
///
/// The engine calls the two methods that give [`Delta`]s. By default they take all text for the
/// answer, so a decoder of plain text needs only the other two.
pub trait TextDecoder: Send {
    /// Takes the next token, and returns the answer's text that is now complete, which may be empty.
    fn push(&mut self, token: u32) -> Result<String, CallbackError>;

    /// Returns the answer's text that was held back, such as an unfinished character.
    fn finish(self: Box<Self>) -> Result<String, CallbackError>;

    /// Like [`push`](Self::push), for all that a reply holds.
    fn push_deltas(&mut self, token: u32) -> Result<Vec<Delta>, CallbackError> {
        Ok(vec![Delta::Answer(self.push(token)?)])
    }

    /// Like [`finish`](Self::finish), for all that a reply holds.
    fn finish_deltas(self: Box<Self>) -> Result<Vec<Delta>, CallbackError> {
        Ok(vec![Delta::Answer(self.finish()?)])
    }
}

/// Makes a request's events. Their text ends before the first stop string.
pub(super) struct TextStream {
    request: RequestId,
    /// `None` for a request that has no text, and once it has ended.
    text: Option<Box<(Box<dyn TextDecoder>, StopStrings)>>,
    calls_left: usize,
    reasoning_tokens: usize,
    /// The last tokens, which have given no text yet.
    silent_tokens: usize,
    /// Those of the stop token.
    pub stop_figures: Option<LogProbabilities>,
}

impl TextStream {
    pub fn new(
        request: RequestId,
        decoder: Option<Box<dyn TextDecoder>>,
        stops: Vec<String>,
        max_calls: Option<NonZeroUsize>,
    ) -> Result<Self> {
        check_stop_strings(&stops)?;
        if decoder.is_none() && !stops.is_empty() {
            return Err(Error::NoDecoder);
        }
        let text = decoder.map(|decoder| Box::new((decoder, StopStrings::new(stops))));
        let calls_left = max_calls.map_or(usize::MAX, NonZeroUsize::get);
        Ok(Self {
            request,
            text,
            calls_left,
            reasoning_tokens: 0,
            silent_tokens: 0,
            stop_figures: None,
        })
    }

    /// The event of the next token, and the reason if its text ends the answer.
    pub fn push(
        &mut self,
        token: u32,
        log_probabilities: Option<LogProbabilities>,
    ) -> Result<(Event, Option<FinishReason>)> {
        let (mut deltas, stop) = match self.text.as_deref_mut() {
            Some((decoder, stops)) => stops.cut(guard(DECODER, || decoder.push_deltas(token))?),
            None => (Vec::new(), None),
        };
        let stop = self.cut_calls(&mut deltas).or(stop.map(FinishReason::StopString));
        self.count_reasoning(&deltas);
        if stop.is_some() {
            self.text = None;
        }
        let (request, text) = (self.request, Delta::answer_in(&deltas));
        Ok((Event::Token { request, token, text, deltas, log_probabilities }, stop))
    }

    /// The last event, with all that was held back. That may still complete a stop string.
    pub fn finish(&mut self, mut outcome: Result<FinishReason>, usage: Usage) -> Event {
        let mut deltas = Vec::new();
        if let Some((decoder, mut stops)) = self.text.take().map(|text| *text) {
            match guard(DECODER, || decoder.finish_deltas()) {
                Ok(last) => {
                    let stop;
                    (deltas, stop) = stops.cut(last);
                    deltas.extend(stops.release());
                    outcome = outcome.map(|reason| stop.map_or(reason, FinishReason::StopString));
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        let (request, text) = (self.request, Delta::answer_in(&deltas));
        let log_probabilities = self.stop_figures.take();
        Event::Finished { request, text, deltas, outcome, usage, log_probabilities }
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// Drops what follows the last call that the answer may have.
    fn cut_calls(&mut self, deltas: &mut Vec<Delta>) -> Option<FinishReason> {
        let is_last = |delta: &Delta| {
            self.calls_left -= usize::from(*delta == Delta::CallEnd);
            self.calls_left == 0
        };
        let last = deltas.iter().position(is_last)?;
        deltas.truncate(last + 1);
        Some(FinishReason::Calls)
    }

    /// A token that gives no text counts with the text that follows it.
    fn count_reasoning(&mut self, deltas: &[Delta]) {
        self.silent_tokens += 1;
        match deltas.iter().find(|delta| !matches!(delta, Delta::Control(_))) {
            Some(Delta::Reasoning(_)) => self.reasoning_tokens += take(&mut self.silent_tokens),
            Some(_) => self.silent_tokens = 0,
            None => {}
        }
    }
}

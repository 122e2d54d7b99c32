//! Turns an answer's tokens into the text of its events.

mod pattern;
mod stop_strings;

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
}

impl TextStream {
    pub fn new(
        request: RequestId,
        decoder: Option<Box<dyn TextDecoder>>,
        stops: Vec<String>,
    ) -> Result<Self> {
        check_stop_strings(&stops)?;
        if decoder.is_none() && !stops.is_empty() {
            return Err(Error::NoDecoder);
        }
        let text = decoder.map(|decoder| Box::new((decoder, StopStrings::new(stops))));
        Ok(Self { request, text })
    }

    /// The event of the next token, and the index of the stop string that it completes.
    pub fn push(
        &mut self,
        token: u32,
        log_probabilities: Option<LogProbabilities>,
    ) -> Result<(Event, Option<usize>)> {
        let (deltas, stop) = match self.text.as_deref_mut() {
            Some((decoder, stops)) => stops.cut(guard(DECODER, || decoder.push_deltas(token))?),
            None => (Vec::new(), None),
        };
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
        Event::Finished { request, text, deltas, outcome, usage }
    }
}

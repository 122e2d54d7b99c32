use libmir_runtime::{CallbackError, Delta, TextDecoder};

use super::calls::Calls;
use super::parser::Parser;
use crate::text::syntax::State;
use crate::text::{Detokenizer, Result, Syntax, Tokenizer};

/// A template opens a reply within so many tokens of its end.
const OPENING_TOKENS: usize = 32;

/// Whom a model's text is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// What the model writes for itself or for a tool.
    Reasoning,
    /// What it writes for the user.
    Answer,
}

/// Some text of a reply. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The part that the text continues.
    pub part: Part,
    /// The text, without markers and channel names.
    pub text: String,
}

/// Turns a reply into text as its tokens arrive, and tells reasoning from the answer by the model's
/// [`Syntax`]. It is the [`TextDecoder`] of an engine's request.
///
/// One made [`From`] a [`Detokenizer`] takes all text for the answer.
#[derive(Clone, Debug)]
pub struct Splitter {
    detokenizer: Detokenizer,
    parser: Parser,
    /// What has been read and not yet returned.
    deltas: Vec<Delta>,
    /// Whether a control token that is no marker gives its spelling as text.
    pub(in crate::text) spells_controls: bool,
}

impl From<Detokenizer> for Splitter {
    fn from(detokenizer: Detokenizer) -> Self {
        let parser = Parser::new(&Syntax::PLAIN, Vec::new());
        Self { detokenizer, parser, deltas: Vec::new(), spells_controls: false }
    }
}

impl Tokenizer {
    /// Starts to decode the reply to the chat `prompt`, with its reasoning kept apart.
    pub fn splitter(&self, prompt: &[u32]) -> Result<Splitter> {
        let tokens = self.marker_tokens(self.syntax().rules().map(|rule| rule.marker));
        let parser = Parser::new(self.syntax(), tokens);
        let fresh = Splitter { parser, ..self.detokenizer(&[])?.into() };
        let opened =
            fresh.clone().read_opening(&prompt[prompt.len().saturating_sub(OPENING_TOKENS)..])?;
        Ok(Splitter { parser: opened.unwrap_or(fresh.parser), ..fresh })
    }

    /// Those of the `markers` that have a token of their own.
    pub(in crate::text) fn marker_tokens(
        &self,
        markers: impl IntoIterator<Item = &'static str>,
    ) -> Vec<(u32, &'static str)> {
        markers
            .into_iter()
            .filter_map(|marker| Some((self.added_token_id(marker)?, marker)))
            .collect()
    }
}

impl Splitter {
    /// Takes the next token, and returns the text that is now complete, if there is any.
    pub fn push(&mut self, token: u32) -> Result<Option<Piece>> {
        self.read(token)?;
        Ok(self.next_piece())
    }

    /// Returns the text that was held back. An unfinished character becomes U+FFFD.
    pub fn finish(mut self) -> Result<Option<Piece>> {
        self.read_end()?;
        Ok(self.next_piece())
    }

    pub(in crate::text) fn expect_calls(&mut self, calls: Calls) {
        let tokens = self.detokenizer.tokenizer().marker_tokens(calls.syntax.markers());
        self.parser.expect_calls(calls, tokens);
    }

    /// Goes on with the answer in which `prompt` ends.
    pub(in crate::text) fn continue_answer(&mut self, prompt: &[u32]) -> Result<()> {
        self.detokenizer = self.detokenizer.tokenizer().detokenizer(prompt)?;
        self.parser.state = State::Answer;
        Ok(())
    }

    /// Where the next text falls.
    pub(in crate::text) fn state(&self) -> State {
        self.parser.state
    }

    /// The parser behind a prompt that ends in a marker, as when a template opens the reasoning.
    fn read_opening(mut self, prompt: &[u32]) -> Result<Option<Parser>> {
        let tokenizer = self.detokenizer.tokenizer().clone();
        let is_marker = |&token: &u32| self.parser.marker(token).is_some();
        let last_control =
            prompt.iter().rposition(|token| !tokenizer.is_text(*token) && !is_marker(token));
        let end = &prompt[last_control.map_or(0, |index| index + 1)..];
        let text = tokenizer.decode(end)?;
        if let Some(start) = self.parser.last_spelled(&text) {
            self.parser.push_text(&text[start..], &mut self.deltas);
        } else if let Some(start) = end.iter().rposition(is_marker) {
            end[start..].iter().try_for_each(|&token| self.read(token))?;
        }
        Ok(self.parser.into_reply(&self.deltas))
    }

    fn read(&mut self, token: u32) -> Result<()> {
        if let Some(marker) = self.parser.marker(token) {
            self.parser.push_text(&self.detokenizer.flush()?, &mut self.deltas);
            if self.parser.push_marker(marker, &mut self.deltas) {
                return Ok(());
            }
        }
        match self.detokenizer.tokenizer().control_spelling(token) {
            Some(spelling) if self.spells_controls => {
                let spelling = spelling.to_owned();
                self.parser.push_text(&(self.detokenizer.flush()? + &spelling), &mut self.deltas);
            }
            Some(spelling) => self.deltas.push(Delta::Control(spelling.into())),
            None => self.parser.push_text(&self.detokenizer.push(token)?, &mut self.deltas),
        }
        Ok(())
    }

    fn read_end(&mut self) -> Result<()> {
        self.parser.push_text(&self.detokenizer.flush()?, &mut self.deltas);
        self.parser.finish(&mut self.deltas);
        Ok(())
    }

    /// The first text of one part. That of another, if the same token held it, waits its turn.
    fn next_piece(&mut self) -> Option<Piece> {
        let part_of = |delta: &Delta| match delta {
            Delta::Answer(_) => Some(Part::Answer),
            Delta::Reasoning(_) => Some(Part::Reasoning),
            _ => None,
        };
        self.deltas.retain(|delta| part_of(delta).is_some());
        let part = part_of(self.deltas.first()?)?;
        let count = self.deltas.iter().take_while(|delta| part_of(delta) == Some(part)).count();
        let run: Vec<_> = self.deltas.drain(..count).collect();
        Some(Piece { part, text: Delta::answer_in(&run) + &Delta::reasoning_in(&run) })
    }
}

impl TextDecoder for Splitter {
    fn push(&mut self, token: u32) -> Result<String, CallbackError> {
        Ok(Delta::answer_in(&self.push_deltas(token)?))
    }

    fn finish(self: Box<Self>) -> Result<String, CallbackError> {
        Ok(Delta::answer_in(&self.finish_deltas()?))
    }

    fn push_deltas(&mut self, token: u32) -> Result<Vec<Delta>, CallbackError> {
        self.read(token)?;
        Ok(std::mem::take(&mut self.deltas))
    }

    fn finish_deltas(mut self: Box<Self>) -> Result<Vec<Delta>, CallbackError> {
        self.read_end()?;
        Ok(self.deltas)
    }
}

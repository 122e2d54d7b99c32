//! The one state machine that follows every [`Syntax`].

use std::mem::{replace, take};

use libmir_runtime::Delta;

use super::calls::{Calls, MAX_BLANK_BYTES, Reader};
use crate::text::syntax::{Rule, State, Syntax};

#[derive(Clone, Debug)]
pub(super) struct Parser {
    syntax: &'static Syntax,
    /// The markers that have a token of their own.
    tokens: Vec<(u32, &'static str)>,
    /// A model that has used one of those tokens means only text when it spells a marker out.
    uses_tokens: bool,
    pub(super) state: State,
    /// Text that may begin a marker, or blank text that may come before one.
    held: String,
    header: String,
    calls: Option<Calls>,
    calling: Option<Box<Calling>>,
}

/// The calls that are being read, and what is needed to go on if they turn out to be text.
#[derive(Clone, Debug)]
struct Calling {
    reader: Reader,
    state: State,
    /// The blank text before them.
    blank: String,
    /// The markers that came as tokens, and so are never text.
    tokens: Vec<&'static str>,
}

impl Parser {
    pub(super) fn new(syntax: &'static Syntax, tokens: Vec<(u32, &'static str)>) -> Self {
        let state = if syntax.rules().next().is_some() { State::Start } else { State::Answer };
        let (held, header, calls, calling) = Default::default();
        Self { syntax, tokens, uses_tokens: false, state, held, header, calls, calling }
    }

    /// Also reads `calls`, some of whose markers are these `tokens`.
    pub(super) fn expect_calls(&mut self, calls: Calls, tokens: Vec<(u32, &'static str)>) {
        if self.syntax.rules().next().is_none() {
            self.state = State::Start;
        }
        self.calls = Some(calls);
        self.tokens.extend(tokens);
    }

    /// The marker that `token` is.
    pub(super) fn marker(&self, token: u32) -> Option<&'static str> {
        self.tokens.iter().find(|&&(id, _)| id == token).map(|&(_, marker)| marker)
    }

    /// Where the last marker that is only text starts, at the end of a prompt's `text`.
    pub(super) fn last_spelled(&self, text: &str) -> Option<usize> {
        let spelled = self.syntax.rules().filter(|rule| !self.has_token(rule));
        let first = spelled
            .filter(|rule| rule.from.contains(&State::Reasoning) || rule.to == State::Opening);
        first.filter_map(|rule| text.trim_end().strip_suffix(rule.marker)).map(str::len).min()
    }

    /// Goes on behind a prompt's last markers, unless text has followed them.
    pub(super) fn into_reply(mut self, prompt: &[Delta]) -> Option<Self> {
        let is_blank = |text: &str| text.trim().is_empty();
        let is_clean = is_blank(&take(&mut self.held))
            && is_blank(&(Delta::answer_in(prompt) + &Delta::reasoning_in(prompt)));
        // A model may answer without the header that the prompt has begun.
        if self.state == State::Header && !self.is_aside() {
            self.state = State::Start;
        }
        is_clean.then_some(self)
    }

    pub(super) fn push_text(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        self.held.push_str(text);
        while self.advance(false, deltas) {}
    }

    /// Follows a marker's token, or returns false if it means nothing here.
    pub(super) fn push_marker(&mut self, marker: &'static str, deltas: &mut Vec<Delta>) -> bool {
        if let Some(calling) = &mut self.calling {
            calling.tokens.extend(Some(marker).filter(|marker| !calling.tokens.contains(marker)));
            self.held.push_str(marker);
            self.read_calls(false, deltas);
            let Some(before) = self.held.strip_suffix(marker).filter(|_| self.calling.is_none())
            else {
                return true;
            };
            self.held.truncate(before.len());
        }
        while self.calling.is_none() && self.advance(true, deltas) {}
        if self.calling.is_some() {
            return self.push_marker(marker, deltas);
        }
        let Some(rule) = self.rules().find(|rule| rule.marker == marker) else {
            // A stray marker of a call is no text.
            return self.syntax.rules().all(|rule| rule.marker != marker);
        };
        let blank = take(&mut self.held);
        self.uses_tokens = true;
        self.follow(rule, &blank, deltas);
        if let Some(calling) = &mut self.calling {
            calling.tokens.push(marker);
            self.read_calls(false, deltas);
        }
        true
    }

    pub(super) fn finish(&mut self, deltas: &mut Vec<Delta>) {
        while self.advance(true, deltas) || self.read_calls(true, deltas) {}
        if matches!(self.state, State::Start | State::Answer) {
            self.release(self.held.len(), deltas);
        }
    }

    /// Decides on some of the held text, and says whether there may be more to decide. Unless
    /// `is_complete`, more text may follow it.
    fn advance(&mut self, is_complete: bool, deltas: &mut Vec<Delta>) -> bool {
        match self.state {
            State::Start | State::Gap | State::LateOpening => {
                self.expect_marker(State::Answer, is_complete, deltas)
            }
            State::Opening => self.expect_marker(State::Reasoning, is_complete, deltas),
            State::Call => self.read_calls(false, deltas),
            _ => self.search_marker(is_complete, deltas),
        }
    }

    /// Says whether some calls have ended.
    fn read_calls(&mut self, is_last: bool, deltas: &mut Vec<Delta>) -> bool {
        let Some(calling) = &mut self.calling else { return false };
        let Some(text) = calling.reader.read(&mut self.held, is_last, deltas) else { return false };
        let Calling { reader, state, blank, tokens } = &**calling;
        let text = tokens.iter().fold(text, |text, token| text.replace(token, ""));
        let text =
            if reader.has_called() { text.trim_start().into() } else { blank.clone() + &text };
        self.state = match state {
            _ if reader.has_called() && text.is_empty() => State::Gap,
            State::Opening | State::Reasoning if !reader.has_called() => State::Reasoning,
            _ => State::Answer,
        };
        self.calling = None;
        self.held.insert_str(0, &text);
        self.release(text.len(), deltas);
        true
    }

    /// Follows a marker that stands before any other text, or else moves to `otherwise`.
    fn expect_marker(
        &mut self,
        otherwise: State,
        is_complete: bool,
        deltas: &mut Vec<Delta>,
    ) -> bool {
        let text = self.held.trim_start();
        let blank = self.held.len() - text.len();
        if text.is_empty() && blank <= MAX_BLANK_BYTES {
            return false;
        }
        let may_follow =
            |marker: &str| !is_complete && !text.is_empty() && marker.starts_with(text);
        let mut rules = self.spelled_rules().into_iter();
        match rules.find(|rule| text.starts_with(rule.marker) || may_follow(rule.marker)) {
            Some(rule) if text.len() < rule.marker.len() => return false,
            Some(rule) => {
                self.follow_spelled(rule, blank, deltas);
            }
            None => {
                if self.state == State::Gap {
                    self.held.drain(..gap_length(&self.held[..blank]));
                }
                self.state = otherwise;
            }
        }
        true
    }

    /// Releases the text up to the next marker, or up to what may begin one.
    fn search_marker(&mut self, is_complete: bool, deltas: &mut Vec<Delta>) -> bool {
        let rules = self.spelled_rules();
        let found = rules.iter().filter_map(|&rule| Some((self.held.find(rule.marker)?, rule)));
        if let Some((start, rule)) = found.min_by_key(|&(start, _)| start) {
            let blank = if rule.to == State::Call { self.blank_before(start) } else { 0 };
            self.release(start - blank, deltas);
            self.follow_spelled(rule, blank, deltas);
            return true;
        }
        let begins_marker = |end: &str| rules.iter().any(|rule| rule.marker.starts_with(end));
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let undecided = starts.find(|&start| !is_complete && begins_marker(&self.held[start..]));
        let end = undecided.unwrap_or(self.held.len());
        self.release(end - self.blank_before(end), deltas);
        false
    }

    /// The blank bytes before `end` that are dropped if a call follows them.
    fn blank_before(&self, end: usize) -> usize {
        let may_call = self.calls.is_some() && self.state == State::Answer;
        let before =
            self.held[..end].bytes().rev().take(if may_call { MAX_BLANK_BYTES } else { 0 });
        before.take_while(u8::is_ascii_whitespace).count()
    }

    fn release(&mut self, length: usize, deltas: &mut Vec<Delta>) {
        let text: String = self.held.drain(..length).collect();
        match self.state {
            _ if text.is_empty() => {}
            State::Header => self.header.push_str(&text),
            State::Reasoning => deltas.push(Delta::Reasoning(text)),
            _ => deltas.push(Delta::Answer(text)),
        }
    }

    /// Follows the marker that the held text spells behind so many `blank` bytes.
    fn follow_spelled(&mut self, rule: &Rule, blank: usize, deltas: &mut Vec<Delta>) {
        let spelled: String = self.held.drain(..blank + rule.marker.len()).collect();
        self.follow(rule, &spelled[..blank], deltas);
    }

    fn follow(&mut self, rule: &Rule, blank: &str, deltas: &mut Vec<Delta>) {
        let state = replace(&mut self.state, rule.to);
        let reader = match rule.to {
            State::Call => {
                self.held.insert_str(0, rule.marker);
                self.calls.clone().map(Reader::new)
            }
            State::Body => {
                self.state = if self.is_aside() { State::Reasoning } else { State::Answer };
                let header = take(&mut self.header);
                self.calls.as_ref().and_then(|calls| Reader::addressed(calls, &header))
            }
            _ => None,
        };
        let Some(reader) = reader else {
            if state == State::Answer && !blank.is_empty() {
                deltas.push(Delta::Answer(blank.into()));
            }
            self.header.extend((rule.to == State::Header).then_some(rule.marker));
            return deltas.push(Delta::Control(rule.marker.into()));
        };
        let blank = if state == State::Gap { "" } else { blank }.into();
        self.calling = Some(Calling { reader, state, blank, tokens: Vec::new() }.into());
        self.state = State::Call;
    }

    fn is_aside(&self) -> bool {
        self.syntax.aside_words.iter().any(|word| self.header.contains(word))
    }

    fn rules(&self) -> impl Iterator<Item = &'static Rule> {
        let openers = self.calls.iter().flat_map(|calls| calls.syntax.openers);
        self.syntax.rules().chain(openers).filter(|rule| rule.from.contains(&self.state))
    }

    /// The rules that text can set off.
    fn spelled_rules(&self) -> Vec<&'static Rule> {
        self.rules().filter(|rule| !(self.uses_tokens && self.has_token(rule))).collect()
    }

    fn has_token(&self, rule: &Rule) -> bool {
        self.tokens.iter().any(|&(_, marker)| marker == rule.marker)
    }
}

/// How much of the blank text before an answer is no part of it: whole lines, or else the one space
/// behind a marker. The first line keeps its indentation.
fn gap_length(blank: &str) -> usize {
    blank.rfind('\n').map_or(usize::from(blank == " "), |last| last + 1)
}

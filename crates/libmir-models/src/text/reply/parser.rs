//! The one state machine that follows every [`Syntax`].

use std::mem::take;

use libmir_runtime::Delta;

use crate::text::syntax::{Rule, State, Syntax};

/// After this much blank text, no marker is awaited any longer.
const MAX_BLANK_BYTES: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Parser {
    syntax: &'static Syntax,
    /// The markers that have a token of their own.
    tokens: Vec<(u32, &'static str)>,
    /// A model that has used one of those tokens means only text when it spells a marker out.
    uses_tokens: bool,
    state: State,
    /// Text that may begin a marker, or blank text that may come before one.
    held: String,
    header: String,
}

impl Parser {
    pub(super) fn new(syntax: &'static Syntax, tokens: Vec<(u32, &'static str)>) -> Self {
        let state = if syntax.rules().next().is_some() { State::Start } else { State::Answer };
        let (held, header) = Default::default();
        Self { syntax, tokens, uses_tokens: false, state, held, header }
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
    pub(super) fn push_marker(&mut self, marker: &str, deltas: &mut Vec<Delta>) -> bool {
        while self.advance(true, deltas) {}
        let Some(rule) = self.rules().find(|rule| rule.marker == marker) else { return false };
        self.held.clear();
        self.uses_tokens = true;
        self.follow(rule, deltas);
        true
    }

    pub(super) fn finish(&mut self, deltas: &mut Vec<Delta>) {
        while self.advance(true, deltas) {}
        if self.state == State::Start {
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
            _ => self.search_marker(is_complete, deltas),
        }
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
                self.held.drain(..blank + rule.marker.len());
                self.follow(rule, deltas);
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
            self.release(start, deltas);
            self.held.drain(..rule.marker.len());
            self.follow(rule, deltas);
            return true;
        }
        let begins_marker = |end: &str| rules.iter().any(|rule| rule.marker.starts_with(end));
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let undecided = starts.find(|&start| !is_complete && begins_marker(&self.held[start..]));
        self.release(undecided.unwrap_or(self.held.len()), deltas);
        false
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

    fn follow(&mut self, rule: &Rule, deltas: &mut Vec<Delta>) {
        deltas.push(Delta::Control(rule.marker.into()));
        self.header.extend((rule.to == State::Header).then_some(rule.marker));
        self.state = rule.to;
        if rule.to == State::Body {
            self.state = if self.is_aside() { State::Reasoning } else { State::Answer };
            self.header.clear();
        }
    }

    fn is_aside(&self) -> bool {
        self.syntax.aside_words.iter().any(|word| self.header.contains(word))
    }

    fn rules(&self) -> impl Iterator<Item = &'static Rule> {
        self.syntax.rules().filter(|rule| rule.from.contains(&self.state))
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

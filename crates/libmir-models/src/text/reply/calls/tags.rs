//! Arguments that each stand between tags.

use serde_json::json;

use super::Progress;
use super::pieces::{Match, any_follows, follows, starts, take};
use super::value::Untyped;
use crate::text::syntax::Pieces;
use crate::text::tools::{Kinds, MAX_NAME_BYTES, Tags};

#[derive(Clone, Debug)]
pub(super) struct Tagged {
    tags: &'static Tags,
    call_end: Pieces,
    has_member: bool,
    value: Option<Untyped>,
}

impl Tagged {
    pub fn new(tags: &'static Tags, call_end: Pieces) -> Self {
        Self { tags, call_end, has_member: false, value: None }
    }

    /// Whether `text` starts with an argument or with the call's end.
    pub fn may_start(&self, text: &str) -> Match {
        follows(text, self.tags.key[0]).max(self.ends_call(text))
    }

    /// Unless `is_last`, more text may follow the input.
    pub fn read(
        &mut self,
        input: &mut &str,
        is_last: bool,
        kinds: impl Fn(&str) -> Kinds,
        json: &mut String,
    ) -> Progress {
        loop {
            if self.value.is_some() {
                let (length, end) = self.find_value_end(input, is_last);
                self.value.iter_mut().for_each(|value| value.push(take(input, length), json));
                let Match::Yes(length) = end else { return Progress::Waiting };
                take(input, length);
                self.value.take().inspect(|value| value.close(json));
            }
            match (self.ends_call(input), self.key(input)) {
                (Match::Yes(_), _) => {
                    *json += if self.has_member { "}" } else { "{}" };
                    return Progress::Done;
                }
                (_, (Match::Yes(length), key)) => {
                    *json +=
                        &format!("{}{}: ", if self.has_member { ", " } else { "{" }, json!(key));
                    self.value = Some(Untyped::Undecided(kinds(key), String::new()));
                    self.has_member = true;
                    take(input, length);
                }
                (Match::No, (Match::No, _)) => return Progress::Failed,
                _ => return Progress::Waiting,
            }
        }
    }

    fn ends_call(&self, text: &str) -> Match {
        any_follows(text, self.call_end.iter().copied().filter(|piece| !piece.trim().is_empty()))
    }

    /// Matches all that comes before a value, and gives the key in it.
    fn key<'a>(&self, text: &'a str) -> (Match, &'a str) {
        let [before, after] = self.tags.key;
        let start = match follows(text, before) {
            Match::Yes(start) => start,
            other => return (other, ""),
        };
        let rest = &text[start..];
        let near = &rest[..rest.floor_char_boundary(MAX_NAME_BYTES)];
        let Some(length) = near.find(after[0]) else {
            return (if rest.len() < MAX_NAME_BYTES { Match::Maybe } else { Match::No }, "");
        };
        let end = match follows(&rest[length..], after) {
            Match::Yes(bytes) => start + length + bytes,
            other => return (other, ""),
        };
        let found = match starts(&text[end..], self.tags.padding) {
            Match::Maybe => Match::Maybe,
            Match::Yes(padding) => Match::Yes(end + padding),
            Match::No => Match::Yes(end),
        };
        (found, rest[..length].trim())
    }

    /// The bytes that are surely the value's, and what is known of an end behind them.
    fn find_value_end(&self, text: &str, is_last: bool) -> (usize, Match) {
        let places = text.match_indices(['\n', '<']).map(|(at, _)| at);
        let mut ends = places.map(|at| (at, self.value_end(&text[at..], is_last)));
        ends.find(|&(_, end)| end != Match::No).unwrap_or((text.len(), Match::No))
    }

    /// A value may spell its own closing tag, so that counts only before a key or the call's end.
    fn value_end(&self, text: &str, is_last: bool) -> Match {
        let Tags { key, value_end, padding } = self.tags;
        let rest = text.strip_prefix(padding).unwrap_or(text);
        match starts(rest, value_end) {
            Match::Yes(length) => {
                let (after, closers) = (
                    &rest[length..],
                    [key[0], self.call_end, &self.call_end[self.call_end.len() - 1..]],
                );
                match closers
                    .map(|pieces| follows(after, pieces))
                    .into_iter()
                    .fold(Match::No, Match::max)
                {
                    Match::No => Match::No,
                    Match::Maybe if !is_last => Match::Maybe,
                    _ => Match::Yes(text.len() - after.len()),
                }
            }
            // A model may forget the last tag, where values have lines of their own.
            Match::No if rest.len() < text.len() && rest.starts_with('<') => {
                follows(rest, self.call_end).min(Match::Yes(0))
            }
            other => other,
        }
    }
}

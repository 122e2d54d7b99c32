//! Turns one value into JSON: from JSON itself, from Python's literals, or from a notation with bare
//! keys. What was JSON stays as it is.

use std::mem::take as take_all;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::Progress;
use super::pieces::{Match, any_follows, starts, take};

#[derive(Clone, Debug, Default)]
pub(super) struct Json {
    /// The marker around strings that have no escapes.
    raw_quote: Option<&'static str>,
    /// The bracket that closes each open list and object.
    open: Vec<char>,
    /// What closes the open string.
    quote: Option<&'static str>,
    /// A key or a value that has no quotes.
    word: String,
    /// These two wait for the next item, since a last comma is dropped.
    has_comma: bool,
    blank: String,
    expects_key: bool,
}

impl Json {
    pub fn new(raw_quote: Option<&'static str>) -> Self {
        Self { raw_quote, ..Self::default() }
    }

    pub fn read(&mut self, input: &mut &str, json: &mut String) -> Progress {
        while let Some(next) = input.chars().next() {
            let outcome = match self.quote {
                Some(quote) => self.read_string(quote, next, input, json),
                None if !self.word.is_empty() => self.read_word(next, input, json),
                None => self.read_structure(next, input, json),
            };
            match outcome {
                Some(Progress::Done) if !self.open.is_empty() => {}
                Some(progress) => return progress,
                None => {}
            }
        }
        Progress::Waiting
    }

    /// This and the next two are done whenever an item ends.
    fn read_structure(
        &mut self,
        next: char,
        input: &mut &str,
        json: &mut String,
    ) -> Option<Progress> {
        let (mut length, mut outcome) = (next.len_utf8(), None);
        match next {
            _ if next.is_ascii_whitespace() => self.blank.push(next),
            ',' => (self.has_comma, self.expects_key) = (true, self.open.last() == Some(&'}')),
            ':' | '=' => {
                self.expects_key = false;
                self.begin_item(":", json);
            }
            '{' | '[' => {
                self.open.push(if next == '{' { '}' } else { ']' });
                self.expects_key = next == '{';
                self.begin_item(&input[..1], json);
            }
            '}' | ']' if self.open.pop_if(|last| *last == next).is_none() => {
                return Some(Progress::Failed);
            }
            '}' | ']' => {
                (self.has_comma, outcome) = (false, Some(Progress::Done));
                self.begin_item(&input[..1], json);
            }
            '"' | '\'' | '<' => {
                let quotes = ["\"", "'"].into_iter().chain(self.raw_quote);
                match quotes.map(|quote| (starts(input, quote), quote)).max()? {
                    (Match::Yes(bytes), quote) => (length, self.quote) = (bytes, Some(quote)),
                    (Match::Maybe, _) => return Some(Progress::Waiting),
                    (Match::No, _) => return Some(Progress::Failed),
                }
                self.begin_item("\"", json);
            }
            _ => self.word.push(next),
        }
        take(input, length);
        outcome
    }

    fn read_word(&mut self, next: char, input: &mut &str, json: &mut String) -> Option<Progress> {
        if !(if self.expects_key { ":=,}<" } else { ",]}<" }).contains(next) {
            self.word += take(input, next.len_utf8());
            return None;
        }
        let whole = take_all(&mut self.word);
        let word = whole.trim_ascii_end();
        let scalar = scalar(word).filter(|_| !self.expects_key);
        self.begin_item(&scalar.map_or_else(|| Value::from(word).to_string(), String::from), json);
        self.blank += &whole[word.len()..];
        Some(Progress::Done)
    }

    fn read_string(
        &mut self,
        quote: &str,
        next: char,
        input: &mut &str,
        json: &mut String,
    ) -> Option<Progress> {
        let is_raw = self.raw_quote == Some(quote);
        // Raw text may spell its own quote, so the string ends only where its value could.
        let end = match starts(input, quote) {
            Match::Yes(length) if is_raw => any_follows(&input[length..], [",", "}", "]", ":"]),
            other => other,
        };
        match (end, next) {
            (Match::Maybe, _) => return Some(Progress::Waiting),
            (Match::Yes(_), _) => {
                take(input, quote.len());
                self.quote = None;
                json.push('"');
                return Some(Progress::Done);
            }
            (_, '\\') if !is_raw => match input[1..].chars().next() {
                None => return Some(Progress::Waiting),
                Some('\'') => *json += &take(input, 2)[1..],
                Some('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => {
                    *json += take(input, 2)
                }
                Some(_) => escape(take(input, 1), json),
            },
            _ => escape(take(input, next.len_utf8()), json),
        }
        None
    }

    fn begin_item(&mut self, start: &str, json: &mut String) {
        json.extend(take_all(&mut self.has_comma).then_some(','));
        json.extend([&take_all(&mut self.blank), start]);
    }
}

/// The JSON of a word that is a number, a truth value or null, also as Python spells those.
pub(super) fn scalar(word: &str) -> Option<&str> {
    match word {
        "True" => Some("true"),
        "False" => Some("false"),
        "None" => Some("null"),
        _ => serde_json::from_str::<IgnoredAny>(word).is_ok().then_some(word),
    }
}

/// Adds `text` to an open string of JSON.
pub(super) fn escape(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

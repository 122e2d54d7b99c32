//! Keeps a user's text from being read as control tokens.
//!
//! A template joins its own text and the user's into one string. So before it runs, the first
//! character of each control token's spelling in the user's text is swapped for a stand-in. The
//! tokenizer swaps it back once it has picked out the template's control tokens. Text is never cut
//! at a message's edge, so merges across that edge stay as they are in transformers.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use serde_json::{Map, Value};

use super::{Error, Result};

/// Private-use characters, which Unicode normalization and case mapping leave alone.
pub(super) const STAND_INS: RangeInclusive<char> = '\u{100000}'..='\u{10fffd}';

pub(super) struct Disguise<'a> {
    /// Sorted.
    spellings: &'a [String],
    /// From the first character of a spelling to a stand-in that the conversation does not use.
    stand_ins: BTreeMap<char, char>,
}

impl<'a> Disguise<'a> {
    pub(super) fn new(spellings: &'a [String], context: &Map<String, Value>) -> Result<Self> {
        let text = Value::from(context.clone()).to_string();
        let used: BTreeSet<char> = text.chars().filter(|c| STAND_INS.contains(c)).collect();
        let mut free = STAND_INS.filter(|c| !used.contains(c));
        let initials: BTreeSet<char> = spellings.iter().filter_map(|s| s.chars().next()).collect();
        let stand_ins = initials
            .into_iter()
            .map(|initial| Ok((initial, free.next().ok_or(Error::NoFreeCharacter)?)))
            .collect::<Result<_>>()?;
        Ok(Self { spellings, stand_ins })
    }

    pub(super) fn hide_in_object(&self, object: Map<String, Value>) -> Map<String, Value> {
        object.into_iter().map(|(key, value)| (self.hide(&key), self.hide_in(value))).collect()
    }

    /// The character that `character` stands for, or else itself.
    pub(super) fn reveal(&self, character: char) -> char {
        let entry = self.stand_ins.iter().find(|&(_, &stand_in)| stand_in == character);
        entry.map_or(character, |(&initial, _)| initial)
    }

    fn hide_in(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.hide(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.hide_in(item)).collect(),
            Value::Object(object) => self.hide_in_object(object).into(),
            other => other,
        }
    }

    fn hide(&self, text: &str) -> String {
        let trimmed = text.trim_end();
        let hide_at = |(index, character)| match self.stand_ins.get(&character) {
            Some(&stand_in) if trimmed.get(index..).is_some_and(|s| self.is_control(s)) => stand_in,
            _ => character,
        };
        text.char_indices().map(hide_at).collect()
    }

    /// Whether `rest` starts with a spelling, or is the start of one: a template may trim the parts
    /// of a message and join them, which would complete it.
    fn is_control(&self, rest: &str) -> bool {
        let mut candidates = self.spellings;
        for (index, byte) in rest.bytes().enumerate() {
            let byte_of = |spelling: &String| spelling.as_bytes().get(index).copied();
            let start = candidates.partition_point(|spelling| byte_of(spelling) < Some(byte));
            let end = candidates.partition_point(|spelling| byte_of(spelling) <= Some(byte));
            candidates = &candidates[start..end];
            match candidates.first() {
                None => return false,
                Some(shortest) if shortest.len() == index + 1 => return true,
                Some(_) => {}
            }
        }
        !rest.is_empty()
    }
}

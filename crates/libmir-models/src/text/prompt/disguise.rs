//! Tells a user's spellings of control tokens from the template's.
//!
//! A template joins its own text and the user's into one string. So it runs a second time, with a
//! stand-in for each character of the user's that could start a control token, however the text is
//! cut and joined. That run only says which spellings in the real text are the user's.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::Arc,
};

use serde_json::{Map, Value};

use super::controls::Controls;
use crate::text::{Error, Result, stand_ins::StandIns};

/// Private-use characters, which Unicode normalization and case mapping leave alone.
const PRIVATE_USE: RangeInclusive<char> = '\u{100000}'..='\u{10fffd}';

pub(in crate::text) struct Disguise<'a> {
    controls: &'a Controls,
    /// From the first character of a spelling to a stand-in that the text does not use.
    by_initial: BTreeMap<char, char>,
    pub stand_ins: Arc<StandIns>,
}

impl<'a> Disguise<'a> {
    /// For a conversation that renders as `text`.
    pub fn new(controls: &'a Controls, text: &str) -> Result<Self> {
        let used: BTreeSet<char> = text.chars().filter(|c| PRIVATE_USE.contains(c)).collect();
        let mut free = PRIVATE_USE.filter(|c| !used.contains(c));
        let pair = |&initial| Ok((initial, free.next().ok_or(Error::NoFreeCharacter)?));
        let by_initial: BTreeMap<_, _> =
            controls.initials.iter().map(pair).collect::<Result<_>>()?;
        let stand_ins = by_initial.iter().map(|(&initial, &stand_in)| (stand_in, initial));
        Ok(Self { controls, stand_ins: StandIns(stand_ins.collect()).into(), by_initial })
    }

    /// Puts stand-ins in a template's variables, and says whether any was needed.
    pub fn hide(&self, context: &mut Map<String, Value>) -> bool {
        let mut is_changed = false;
        for (name, variable) in context {
            match variable.as_array_mut().filter(|_| name == "messages") {
                Some(messages) => messages.iter_mut().for_each(|message| {
                    is_changed |= self.hide_in(message, message["role"] == "assistant");
                }),
                None => is_changed |= self.hide_in(variable, false),
            }
        }
        is_changed
    }

    /// The `real` text, in which each spelling that `disguised` shows to be a user's starts with a
    /// stand-in.
    pub fn mark(&self, real: &str, disguised: &str) -> Result<String> {
        let disguised = self.stand_ins.reveal(disguised);
        let origins = self.controls.find(&disguised.real);
        let origins =
            origins.map(|(_, spelling)| (spelling, disguised.stored(spelling) != spelling));
        let mut origins: Vec<_> = origins.collect();
        let found: Vec<_> = self.controls.find(real).collect();
        let agree = |origins: &[(&str, bool)]| {
            origins.iter().map(|&(spelling, _)| spelling).eq(found.iter().map(|&(_, text)| text))
        };
        // A filter that escapes text does not know stand-ins, and leaves the real text no spelling.
        if !agree(&origins) {
            origins.retain(|&(_, is_users)| !is_users);
        }
        if !agree(&origins) {
            let reason = "its control tokens cannot be told from those that a message spells";
            return Err(Error::Template { reason: reason.into() });
        }
        let users = found.iter().zip(origins).filter(|(_, (_, is_users))| *is_users);
        Ok(self.with_stand_ins(real, users.map(|(&(at, _), _)| at)))
    }

    fn hide_in(&self, value: &mut Value, is_reply: bool) -> bool {
        let mut is_changed = false;
        match value {
            Value::String(text) => is_changed = self.hide_text(text, is_reply),
            Value::Array(items) => {
                items.iter_mut().for_each(|item| is_changed |= self.hide_in(item, is_reply));
            }
            Value::Object(members) => {
                for (mut key, mut item) in std::mem::take(members) {
                    is_changed |=
                        self.hide_text(&mut key, is_reply) | self.hide_in(&mut item, is_reply);
                    members.insert(key, item);
                }
            }
            _ => {}
        }
        is_changed
    }

    fn hide_text(&self, text: &mut String, is_reply: bool) -> bool {
        let starts = text.char_indices().filter(|(_, c)| self.by_initial.contains_key(c));
        let starts = starts.filter(|&(at, initial)| match self.controls.at_start(&text[at..]) {
            Some(spelling) => !(is_reply && self.controls.of_replies.contains(spelling)),
            // A stand-in has no case and is not trimmed.
            None => !initial.is_alphanumeric() && !initial.is_whitespace(),
        });
        let hidden = self.with_stand_ins(text, starts.map(|(at, _)| at));
        std::mem::replace(text, hidden) != *text
    }

    fn with_stand_ins(&self, text: &str, offsets: impl Iterator<Item = usize>) -> String {
        let mut offsets = offsets.peekable();
        let swap = |(at, c)| offsets.next_if_eq(&at).map_or(c, |_| self.by_initial[&c]);
        text.char_indices().map(swap).collect()
    }
}

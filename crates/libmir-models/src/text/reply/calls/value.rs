//! One value between tags. A string has no quotes there, so the schema decides what the text is.

use serde_json::{Value, json};

use super::Progress;
use super::json::{Json, escape, scalar};
use crate::text::tools::Kinds;

/// A longer text is no number.
const MAX_SCALAR_BYTES: usize = 64;

#[derive(Clone, Debug)]
pub(super) enum Untyped {
    /// It may still be a string or something else.
    Undecided(Kinds, String),
    Text,
    /// With the input that it has left.
    Json(Json, String),
    Over,
}

impl Untyped {
    pub fn push(&mut self, text: &str, json: &mut String) {
        match self {
            Self::Undecided(kinds, held) => {
                *held += text;
                if let Some(decided) = Self::decide(*kinds, held) {
                    let held = std::mem::take(held);
                    json.extend(matches!(decided, Self::Text).then_some('"'));
                    *self = decided;
                    self.push(&held, json);
                }
            }
            Self::Text => escape(text, json),
            Self::Json(reader, left) => {
                *left += text;
                let mut input = left.as_str();
                match reader.read(&mut input, json) {
                    Progress::Waiting => *left = input.into(),
                    _ => *self = Self::Over,
                }
            }
            Self::Over => {}
        }
    }

    pub fn close(&self, json: &mut String) {
        match self {
            Self::Undecided(kinds, held) => {
                let is_allowed = |text: &&str| match serde_json::from_str(text) {
                    Ok(Value::String(_)) => *kinds == Kinds::JSON,
                    parsed => parsed.is_ok_and(|value| kinds.has(Kinds::of(&value))),
                };
                let typed = scalar(held.trim()).filter(is_allowed);
                *json += &typed.map_or_else(|| json!(held).to_string(), String::from);
            }
            Self::Text => json.push('"'),
            Self::Json(..) | Self::Over => {}
        }
    }

    fn decide(kinds: Kinds, held: &str) -> Option<Self> {
        let start = held.char_indices().take(MAX_SCALAR_BYTES).find(|(_, c)| !c.is_whitespace());
        let begun = match start.map(|(_, first)| first) {
            Some('[') => Some(json!([])),
            Some('{') => Some(json!({})),
            Some('"') if kinds == Kinds::JSON => Some(json!("")),
            _ => None,
        };
        if begun.is_some_and(|begun| kinds.has(Kinds::of(&begun))) {
            let is_certain = kinds == Kinds::JSON || !kinds.has(Kinds::STRING);
            return is_certain.then(|| Self::Json(Json::default(), String::new()));
        }
        let is_long = held.len() > MAX_SCALAR_BYTES
            && (start.is_some() || held.chars().nth(MAX_SCALAR_BYTES).is_some());
        (kinds == Kinds::STRING || is_long).then_some(Self::Text)
    }
}

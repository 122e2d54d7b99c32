//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use minijinja::{Error, Value, value::ValueKind};

use super::{
    arguments::{bind, failure},
    formatting::float,
};
use crate::text::stand_ins::StandIns;

const MAX_INDENT: usize = 64;

pub(super) fn tojson(
    stand_ins: &StandIns,
    value: &Value,
    given: &[Value],
) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(given, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.given().map(indent_text).transpose()?;
    let (item_separator, key_separator) = match separators.given() {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let (ensure_ascii, sort_keys) = (ensure_ascii.flag(), sort_keys.flag());
    let style = Style { stand_ins, ensure_ascii, sort_keys, indent, item_separator, key_separator };
    style.value(value, 0)
}

fn indent_text(indent: &Value) -> Result<String, Error> {
    match (indent.as_str(), indent.as_usize()) {
        (Some(text), _) => Ok(text.into()),
        (_, Some(spaces @ ..=MAX_INDENT)) => Ok(" ".repeat(spaces)),
        _ => Err(failure(format!("indent is {indent}, but must be from 0 to {MAX_INDENT}"))),
    }
}

struct Style<'a> {
    stand_ins: &'a StandIns,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl Style<'_> {
    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => float(value.clone().try_into()?).replace("inf", "Infinity"),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => format!("{{{}}}", self.join(self.members(value, depth)?, depth)),
            kind => return Err(failure(format!("a value of type {kind} is not JSON"))),
        })
    }

    fn members(&self, map: &Value, depth: usize) -> Result<Vec<String>, Error> {
        let mut keys: Vec<Value> = map.try_iter()?.collect();
        if self.sort_keys {
            keys.sort();
        }
        let member = |key: &Value| {
            let name = key.as_str().map_or_else(|| self.value(key, depth + 1), |s| Ok(s.into()))?;
            let value = self.value(&map.get_item(key)?, depth + 1)?;
            Ok(format!("{}{}{value}", self.string(&name), self.key_separator))
        };
        keys.iter().map(member).collect()
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let line = format!("\n{}", indent.repeat(depth + 1));
                let items = items.join(&format!("{}{line}", self.item_separator));
                format!("{line}{items}\n{}", indent.repeat(depth))
            }
            _ => items.join(&self.item_separator),
        }
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let mut escaped = String::new();
        for character in quoted.chars() {
            if self.stand_ins.real(character) <= '~' {
                escaped.push(character);
            } else {
                let mut units = [0; 2];
                let units = self.stand_ins.real(character).encode_utf16(&mut units).iter();
                escaped.extend(units.map(|unit| format!("\\u{unit:04x}")));
            }
        }
        escaped
    }
}

//! Python's two ways to format a string. minijinja does all but the conversions of values.

use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};
use minijinja::{
    Value,
    formatting::{FormatStyle, format},
    value::ValueKind,
};

use super::arguments::Result;

static PERCENT_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"%%|%(?:\(([^)]*)\))?([-+ #0-9.]*)([a-zA-Z])").expect("it is valid")
});
static BRACE_FIELD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{\{|\{(\w*)([^!:}]*)(?:!([rs]))?").expect("it is valid"));

/// `pattern % values`.
pub(super) fn with_percent(pattern: &str, values: &[Value]) -> Result<String> {
    let (mut unused, mut converted) = (values.iter(), Vec::new());
    let pattern = PERCENT_FIELD.replace_all(pattern, |field: &Captures| {
        let Some(kind) = field.get(3).map(|kind| kind.as_str()) else { return "%%".into() };
        let value = match field.get(1) {
            Some(key) => values.first().and_then(|map| map.get_attr(key.as_str()).ok()),
            None => unused.next().cloned(),
        };
        converted.extend(value.map(|value| convert(value, kind)));
        format!("%{}{}", &field[2], if kind == "r" { "s" } else { kind })
    });
    format(FormatStyle::Printf, &pattern, &converted)
}

/// `pattern.format(...)`.
pub(super) fn with_braces(pattern: &str, given: &[Value]) -> Result<String> {
    let named = given.last().filter(|last| last.is_kwargs());
    let mut values = given[..given.len() - usize::from(named.is_some())].to_vec();
    let mut unnumbered = 0..;
    let pattern = BRACE_FIELD.replace_all(pattern, |field: &Captures| {
        let Some(name) = field.get(1).map(|name| name.as_str()) else { return "{{".into() };
        let index = if name.is_empty() { unnumbered.next() } else { name.parse().ok() };
        let value = match index {
            Some(index) => given.get(index).cloned(),
            None => named.and_then(|named| named.get_attr(name).ok()),
        };
        if let Some((value, kind)) = value.zip(field.get(3)).filter(|_| field[2].is_empty()) {
            values.push(convert(value, kind.as_str()));
            return format!("{{{}", values.len() - 1);
        }
        format!(
            "{{{}{}",
            index.map_or(name.into(), |index| index.to_string()),
            &field[0][1 + name.len()..]
        )
    });
    values.extend(named.cloned());
    format(FormatStyle::StrFormat, &pattern, &values)
}

/// Python's `str`.
pub(super) fn string(value: &Value) -> Value {
    match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float).into()
        }
        _ => value.to_string().into(),
    }
}

/// Rust and Python choose the same digits, but Python writes an exponent as in `1e-07`.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?)));
    parts.map_or_else(|| text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

/// A number or a truth value, as Python counts it.
pub(super) fn number(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::Bool => Some(value.is_true().into()),
        _ => value.clone().try_into().ok(),
    }
}

fn convert(value: Value, kind: &str) -> Value {
    match (kind, number(&value)) {
        ("r", _) if value.as_str().is_some() => format!("{value:?}").into(),
        ("r" | "s", _) => string(&value),
        ("d" | "i", Some(number)) if !value.is_integer() => (number as i128).into(),
        _ => value,
    }
}

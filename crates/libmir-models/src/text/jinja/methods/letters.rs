//! The methods of strings that test, recase, pad, join and format.

use minijinja::{ErrorKind, State, Value, value::Kwargs};

use crate::text::jinja::{
    arguments::{Result, bind, failure},
    formatting::with_braces,
};

const BYTES_PER_STEP: usize = 64;

pub(super) fn call(state: &State, text: &str, name: &str, given: &[Value]) -> Result<Value> {
    Ok(match name {
        "center" | "ljust" | "rjust" | "zfill" => pad(state, text, name, given)?.into(),
        "expandtabs" => expand_tabs(state, text, given)?.into(),
        "splitlines" => lines(text, bind(given, ["keepends"])?[0].flag()).collect(),
        "join" => join(state, text, given)?.into(),
        "format" => with_braces(text, given)?.into(),
        "format_map" => {
            let [map] = bind(given, ["mapping"])?;
            let pairs = map.required()?.as_object().and_then(|map| map.try_iter_pairs());
            let named = pairs.into_iter().flatten().map(|(key, value)| (key.to_string(), value));
            with_braces(text, &[Kwargs::from_iter(named).into()])?.into()
        }
        _ => {
            let value =
                test(text, name).map(Value::from).or_else(|| Some(recase(text, name)?.into()));
            let value = value.ok_or(ErrorKind::UnknownMethod)?;
            bind(given, []).map(|[]| value)?
        }
    })
}

/// Python also counts the four separators of ASCII.
pub(in crate::text::jinja) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Takes the steps for a string that may be far longer than its parts, before it is made.
pub(in crate::text::jinja) fn pay_for(state: &State, bytes: usize) -> Result<()> {
    state.consume_fuel((bytes / BYTES_PER_STEP) as u64)
}

fn test(text: &str, name: &str) -> Option<bool> {
    let all = |is: fn(char) -> bool| !text.is_empty() && text.chars().all(is);
    let (has_lower, has_upper) =
        (text.contains(char::is_lowercase), text.contains(char::is_uppercase));
    Some(match name {
        "isalnum" => all(char::is_alphanumeric),
        "isalpha" => all(char::is_alphabetic),
        "isascii" => text.is_ascii(),
        "isdecimal" | "isdigit" | "isnumeric" => all(char::is_numeric),
        "isidentifier" => {
            all(|c| c == '_' || c.is_alphanumeric()) && !text.starts_with(char::is_numeric)
        }
        "islower" => has_lower && !has_upper,
        "isprintable" => !text.contains(|c: char| c.is_control() || (c != ' ' && is_space(c))),
        "isspace" => all(is_space),
        "istitle" => has_upper && title(text) == text,
        "isupper" => has_upper && !has_lower,
        _ => return None,
    })
}

fn recase(text: &str, name: &str) -> Option<String> {
    Some(match name {
        "capitalize" => {
            let (first, rest) = text.split_at(text.chars().next().map_or(0, char::len_utf8));
            first.to_uppercase() + &rest.to_lowercase()
        }
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect(),
        "lower" => text.to_lowercase(),
        "swapcase" => text.chars().map(|c| with_case(c, c.is_lowercase())).collect(),
        "title" => title(text),
        "upper" => text.to_uppercase(),
        _ => return None,
    })
}

/// A word starts behind anything that has no case, such as `_` or a digit.
fn title(text: &str) -> String {
    let starts =
        [' '].into_iter().chain(text.chars()).map(|c| !c.is_lowercase() && !c.is_uppercase());
    text.chars().zip(starts).map(|(character, starts)| with_case(character, starts)).collect()
}

fn with_case(character: char, is_upper: bool) -> String {
    if is_upper { character.to_uppercase().collect() } else { character.to_lowercase().collect() }
}

fn pad(state: &State, text: &str, name: &str, given: &[Value]) -> Result<String> {
    let [width, fill] = bind(given, ["width", "fillchar"])?;
    let width = width.integer()?.ok_or_else(|| width.invalid("a whole number"))?.max(0) as usize;
    let fill = fill.optional_text()?.unwrap_or(if name == "zfill" { "0" } else { " " });
    let room = width.saturating_sub(text.chars().count());
    pay_for(state, room.saturating_mul(fill.len()))?;
    let before = match name {
        "center" => room / 2 + (room & width & 1),
        "ljust" => 0,
        _ => room,
    };
    let (sign, text) = text.split_at(usize::from(name == "zfill" && text.starts_with(['+', '-'])));
    Ok([sign, &fill.repeat(before), text, &fill.repeat(room - before)].concat())
}

fn expand_tabs(state: &State, text: &str, given: &[Value]) -> Result<String> {
    let size = bind(given, ["tabsize"])?[0].integer()?.unwrap_or(8).max(0) as usize;
    pay_for(state, text.matches('\t').count().saturating_mul(size))?;
    let (mut expanded, mut column) = (String::new(), 0_usize);
    for character in text.chars() {
        if character == '\t' {
            expanded += &" ".repeat(column.checked_rem(size).map_or(0, |used| size - used));
        } else {
            expanded.push(character);
        }
        column = if matches!(character, '\t' | '\n' | '\r') { 0 } else { column + 1 };
    }
    Ok(expanded)
}

fn lines(mut text: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    let is_break =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (length, end) = text.match_indices(is_break).next().unwrap_or((text.len(), ""));
        let whole = length + if text[length..].starts_with("\r\n") { 2 } else { end.len() };
        let line = &text[..if keeps_ends { whole } else { length }];
        text = &text[whole..];
        (whole > 0).then_some(line)
    })
}

fn join(state: &State, separator: &str, given: &[Value]) -> Result<String> {
    let items: Vec<_> = bind(given, ["iterable"])?[0].required()?.try_iter()?.collect();
    let texts: Option<Vec<_>> = items.iter().map(Value::as_str).collect();
    let texts = texts.ok_or_else(|| failure("only strings can be joined"))?;
    pay_for(state, texts.iter().map(|text| text.len() + separator.len()).sum())?;
    Ok(texts.join(separator))
}

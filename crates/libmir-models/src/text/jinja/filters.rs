//! The filters of Jinja that minijinja lacks, or has in another form.

use std::sync::Arc;

use minijinja::{
    Environment, State, Value, filters as builtin,
    value::{Rest, ValueOrKwargs},
};
use minijinja_contrib::filters as contrib;

use super::{
    arguments::{Result, bind, by_name},
    formatting::{number, string, with_percent},
    methods::{self, is_space, pay_for},
    tojson::tojson,
};
use crate::text::stand_ins::StandIns;

type Given = Rest<ValueOrKwargs>;

pub(super) fn add_to(environment: &mut Environment, stand_ins: &Arc<StandIns>) {
    for (name, method) in [("center", "center"), ("replace", "replace"), ("trim", "strip")] {
        let stand_ins = Arc::clone(stand_ins);
        environment.add_filter(name, move |state: &State, value: &Value, given: Given| {
            let mut given = given.into_values();
            match name {
                "center" if given.is_empty() => given.push(80.into()),
                "replace" => {
                    given.iter_mut().take(2).filter(|v| !v.is_kwargs()).for_each(|v| *v = string(v))
                }
                _ => {}
            }
            methods::call(state, &stand_ins, &string(value), method, &given)
        });
    }
    let stand_ins = Arc::clone(stand_ins);
    environment.add_filter("tojson", move |value: &Value, given: Given| {
        tojson(&stand_ins, value, &given.into_values())
    });
    environment.add_filter("string", string);
    environment.add_filter("title", title);
    environment.add_filter("d", default);
    environment.add_filter("default", default);
    environment.add_filter("indent", indent);
    environment.add_filter("int", int);
    environment.add_filter("float", float);
    environment.add_filter("format", |pattern: &str, given: Given| {
        with_percent(pattern, &given.into_values())
    });
    environment.add_filter("wordcount", |text: String| {
        text.split(|c: char| c != '_' && !c.is_alphanumeric()).filter(|w| !w.is_empty()).count()
    });
    for name in ["e", "escape", "forceescape"] {
        environment.add_filter(name, escape);
    }
    environment.add_filter("filesizeformat", contrib::filesizeformat);
    environment.add_filter("striptags", contrib::striptags);
    add_positions(environment);
}

/// Unlike in the method of that name, a word starts only behind a space, a hyphen or a bracket.
fn title(text: String) -> String {
    let words = text.split_inclusive(|c| is_space(c) || "-({[<".contains(c));
    let capitalize = |word: &str| {
        let (first, rest) = word.split_at(word.chars().next().map_or(0, char::len_utf8));
        first.to_uppercase() + &rest.to_lowercase()
    };
    words.map(capitalize).collect()
}

fn escape(text: String) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    entities.into_iter().fold(text, |text, (character, entity)| text.replace(character, entity))
}

fn default(value: &Value, given: Given) -> Result<Value> {
    let [default, boolean] = bind(&given.into_values(), ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (boolean.flag() && !value.is_true());
    Ok(if is_missing { default.value.unwrap_or("".into()) } else { value.clone() })
}

fn indent(state: &State, value: &Value, given: Given) -> Result<String> {
    let [width, first, blank] = bind(&given.into_values(), ["width", "first", "blank"])?;
    let (unit, count) = match width.text() {
        Ok(text) => (text, 1),
        Err(_) => (" ", width.integer()?.unwrap_or(4).max(0) as usize),
    };
    let text = string(value).to_string().replace("\r\n", "\n");
    pay_for(state, (unit.len() * text.split('\n').count()).saturating_mul(count))?;
    let lines = text.split('\n').enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first.flag() } else { blank.flag() || !line.is_empty() };
        unit.repeat(if is_indented { count } else { 0 }) + line
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

fn int(value: &Value, given: Given) -> Result<Value> {
    let [default, base] = bind(&given.into_values(), ["default", "base"])?;
    let base = base.integer()?.unwrap_or(10).clamp(2, 36) as u32;
    let exact = value.as_str().and_then(|text| i128::from_str_radix(text.trim(), base).ok());
    let exact = exact.or_else(|| value.clone().try_into().ok());
    let whole = exact.or_else(|| Some(parse(value).filter(|number| number.is_finite())? as i128));
    Ok(whole.map_or(default.value.unwrap_or(0.into()), Value::from))
}

fn float(value: &Value, given: Given) -> Result<Value> {
    let [default] = bind(&given.into_values(), ["default"])?;
    Ok(parse(value).map_or(default.value.unwrap_or(0.0.into()), Value::from))
}

fn parse(value: &Value) -> Option<f64> {
    value.as_str().map_or_else(|| number(value), |text| text.trim().parse().ok())
}

/// Adds the filters that take their arguments only by name, so that they take them by position too.
fn add_positions(environment: &mut Environment) {
    let filters: [(_, _, &[_]); _] = [
        ("dictsort", Value::from_function(builtin::dictsort), &["case_sensitive", "by", "reverse"]),
        ("sort", Value::from_function(builtin::sort), &["reverse", "case_sensitive", "attribute"]),
        ("unique", Value::from_function(builtin::unique), &["case_sensitive", "attribute"]),
        (
            "truncate",
            Value::from_function(contrib::truncate),
            &["length", "killwords", "end", "leeway"],
        ),
        (
            "wordwrap",
            Value::from_function(contrib::wordwrap),
            &["width", "break_long_words", "wrapstring", "break_on_hyphens"],
        ),
    ];
    for (name, filter, names) in filters {
        environment.add_filter(name, move |state: &mut State, value: Value, given: Given| {
            filter.call(state, &[value, by_name(&given.into_values(), names)?.into()])
        });
    }
}

//! Writes a grammar in llguidance's dialect of Lark. Each method gives an expression.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use crate::text::Tokenizer;

/// A grammar, with the schemas in it, may be this long.
pub(super) const MAX_BYTES: usize = 4 << 20;

/// JSON may be indented, but a model that prefers blank text must still go on.
const JSON_BLANK: &str = r" |\n[ \t]{0,20}";

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    pub text: String,
    names: HashMap<String, String>,
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, text: String::new(), names: HashMap::new() }
    }

    pub fn is_full(&self) -> bool {
        self.text.len() > MAX_BYTES
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Text that the lexer matches as a whole.
    pub fn terminal(&mut self, body: &str) -> String {
        self.define("TEXT", "", body)
    }

    pub fn either(&mut self, alternatives: impl IntoIterator<Item = String>) -> String {
        self.rule(&Vec::from_iter(alternatives).join(" | "))
    }

    /// These pieces, with a marker as its token where it has one.
    pub fn pieces(&self, pieces: &[&str]) -> String {
        let piece = |piece: &&str| self.token(piece).unwrap_or_else(|| literal(piece));
        Vec::from_iter(pieces.iter().filter(|piece| !piece.is_empty()).map(piece)).join(" ")
    }

    pub fn token(&self, marker: &str) -> Option<String> {
        let id =
            self.tokenizer.added_token_id(marker).filter(|_| marker.starts_with(['<', '[']))?;
        Some(format!("<[{id}]>"))
    }

    /// Any text, up to the first place where it spells `marker`, and that too.
    pub fn until_spelled(&mut self, marker: &str) -> String {
        self.define("rule", "[lazy]", &format!("{ANY_TEXT} {}", literal(marker)))
    }

    /// Text that matches `pattern`, then `padding`, and then the first `marker`.
    pub fn until(&mut self, pattern: &str, padding: &str, marker: &str) -> String {
        let spelled = literal(marker);
        let text =
            format!("({pattern} & ~({ANY_TEXT} {spelled} {ANY_TEXT})) {}", self.pieces(&[padding]));
        match self.token(marker) {
            Some(token) => format!("{} {token}", self.terminal(&text)),
            None => self.terminal(&format!("{text} {spelled}")),
        }
    }

    /// JSON that meets `schema`, whose references lead into `root`.
    pub fn json(&mut self, schema: &Value, root: &Value) -> String {
        let mut whole =
            if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        if !std::ptr::eq(schema, root) && move_references(&mut whole) {
            whole["$defs"] = json!({"root": root});
            move_references(&mut whole["$defs"]);
        }
        whole["x-guidance"] = json!({"whitespace_pattern": JSON_BLANK});
        self.rule(&format!("%json {whole}"))
    }

    fn define(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        let (definition, number) = (format!("{attributes}: {body}"), self.names.len());
        let name = self.names.entry(prefix.to_owned() + &definition).or_insert_with(|| {
            let _ = writeln!(self.text, "{prefix}_{number}{definition}");
            format!("{prefix}_{number}")
        });
        name.clone()
    }
}

pub(super) fn literal(text: &str) -> String {
    json!(text).to_string().replace('\x7f', r"\u007f")
}

/// Makes local references lead into `$defs/root`, and says whether there are any.
fn move_references(value: &mut Value) -> bool {
    let mut is_moved = false;
    if let Some(Value::String(target)) = value.get_mut("$ref")
        && let Some(pointer) = target.strip_prefix('#')
    {
        (*target, is_moved) = (format!("#/$defs/root{pointer}"), true);
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| is_moved |= move_references(item)),
        Value::Object(all) => all.values_mut().for_each(|item| is_moved |= move_references(item)),
        _ => {}
    }
    is_moved
}

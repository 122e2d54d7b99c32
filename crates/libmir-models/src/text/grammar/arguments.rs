//! The grammar of a call's arguments, in each notation. What a notation's own form cannot express is
//! written as JSON, which its reader takes too.

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, literal};
use crate::text::tools::{Alternative, Members, Notation, Schema, Tags, Tool};

/// Values that nest deeper, as those of a schema that refers to itself do, are written as JSON.
const MAX_BARE_DEPTH: usize = 4;

/// What the arguments are held to.
pub(super) fn schema(tool: &Tool) -> Value {
    let mut schema = if tool.is_enforced { tool.parameters.clone() } else { json!({}) };
    schema["type"] = "object".into();
    schema
}

/// Fails with the keyword that the notation cannot enforce.
pub(super) fn write(lark: &mut Lark, notation: &Notation, tool: &Tool) -> Result<String, String> {
    let root = schema(tool);
    let mut writer = Writer { lark, schema: Schema::new(&root) };
    Ok(match notation {
        Notation::Json => writer.json(&root),
        Notation::Bare(quote) if !tool.is_enforced => writer.any_bare_object(quote),
        Notation::Bare(quote) => writer.bare_other(&root, quote, 0),
        Notation::Tags(tags) => writer.tagged(writer.schema.members(&root)?, tags),
    })
}

struct Writer<'a, 'l> {
    lark: &'a mut Lark<'l>,
    schema: Schema<'a>,
}

impl Writer<'_, '_> {
    fn json(&mut self, schema: &Value) -> String {
        if self.lark.is_full() { String::new() } else { self.lark.json(schema, self.schema.root) }
    }

    fn tagged(&mut self, members: Members, tags: &Tags) -> String {
        let [before, after] = tags.key.map(|pieces| self.lark.pieces(pieces));
        let padding = self.lark.pieces(&[tags.padding]);
        let mut member = |key: &str, schema, count: &str| {
            let value = self.tagged_value(schema, tags);
            format!("({before} {key} {after} {padding} {value} {padding}){count} ")
        };
        let listed = members.listed.iter();
        let listed = listed.map(|&(key, schema, is_required)| {
            (literal(key), schema, if is_required { "" } else { "?" })
        });
        let free = members.free.map(|schema| (r"/[^<>\s]{1,64}/".into(), schema, "*"));
        listed.chain(free).map(|(key, schema, count)| member(&key, schema, count)).collect()
    }

    /// With its closing tag.
    fn tagged_value(&mut self, schema: &Value, &Tags { value_end, padding, .. }: &Tags) -> String {
        let end = self.lark.pieces(&[padding, value_end]);
        let Some(alternatives) = self.schema.alternatives(schema).filter(|all| !all.is_empty())
        else {
            return format!("{} {end}", self.json(schema));
        };
        let alternatives = alternatives.into_iter().map(|alternative| match alternative {
            Alternative::Text { least, most } => {
                self.lark.until(&text(least, most), padding, value_end)
            }
            Alternative::Literal(Value::String(text)) => self.spelled(&text, padding, value_end),
            Alternative::Literal(value) => self.spelled(&value.to_string(), padding, value_end),
            Alternative::Other(schema) => format!("{} {end}", self.json(&schema)),
        });
        let alternatives = Vec::from_iter(alternatives);
        self.lark.either(alternatives)
    }

    fn spelled(&mut self, text: &str, padding: &str, marker: &str) -> String {
        self.lark.until(&literal(text), padding, marker)
    }

    fn bare(&mut self, schema: &Value, quote: &str, depth: usize) -> String {
        let is_plain =
            |all: &Vec<_>| !all.is_empty() && depth < MAX_BARE_DEPTH && !self.lark.is_full();
        let Some(alternatives) = self.schema.alternatives(schema).filter(is_plain) else {
            return self.json(schema);
        };
        let open = self.lark.pieces(&[quote]);
        let alternatives = alternatives.into_iter().map(|alternative| match alternative {
            Alternative::Text { least, most } => {
                format!("{open} {}", self.lark.until(&text(least, most), "", quote))
            }
            Alternative::Literal(Value::String(text)) => {
                format!("{open} {}", self.spelled(&text, "", quote))
            }
            Alternative::Literal(value) => self.json(&json!({"const": value})),
            Alternative::Other(schema) => self.bare_other(&schema, quote, depth + 1),
        });
        let alternatives = Vec::from_iter(alternatives);
        self.lark.either(alternatives)
    }

    fn bare_other(&mut self, schema: &Value, quote: &str, depth: usize) -> String {
        let is_bare = |key: &str| {
            !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.$".contains(c))
        };
        if let Some(items) = self.schema.items(schema) {
            let item = self.bare(items, quote, depth);
            return self.lark.rule(&format!(r#""[" ({item} ("," {item})*)? "]""#));
        }
        let members = self.schema.members(schema).ok().filter(|_| schema["type"] == "object");
        let Some(Members { mut listed, free: None }) = members else { return self.json(schema) };
        listed.sort_unstable_by_key(|&(key, ..)| key.to_lowercase());
        // What may follow from each member on: if an earlier one was written, and if none was.
        let (mut later, mut first) = (literal("}"), literal("}"));
        for (key, schema, is_required) in listed.into_iter().rev() {
            let key = if is_bare(key) { key.into() } else { json!(key).to_string() };
            let member = format!("{} {}", literal(&(key + ":")), self.bare(schema, quote, depth));
            let skipped = if is_required { String::new() } else { format!("| {first}") };
            first = self.lark.rule(&format!("{member} {later} {skipped}"));
            later = self
                .lark
                .rule(&format!(r#"("," {member}){} {later}"#, if is_required { "" } else { "?" }));
        }
        format!(r#""{{" {first}"#)
    }

    /// The one grammar here that refers to itself.
    fn any_bare_object(&mut self, quote: &str) -> String {
        const OBJECT: &str = "\nbare_object: \"{\" (bare_member (\",\" bare_member)*)? \"}\"\n";
        if !self.lark.text.contains(OBJECT) {
            let text =
                format!("{} {}", self.lark.pieces(&[quote]), self.lark.until(ANY_TEXT, "", quote));
            let scalar = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?/";
            self.lark.text += &format!(
                "{OBJECT}bare_member: /[A-Za-z0-9_.$-]+/ \":\" bare_value\n\
                 bare_value: {text} | {scalar} | bare_object | \"[\" (bare_value (\",\" bare_value)*)? \"]\"\n"
            );
        }
        "bare_object".into()
    }
}

fn text(least: u64, most: Option<u64>) -> String {
    format!("/(?s:.){{{least},{}}}/", most.map(|most| most.to_string()).unwrap_or_default())
}

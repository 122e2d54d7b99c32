//! What a tool's schema says of arguments that are not written as JSON.

use std::cell::Cell;

use serde_json::{Map, Value};

/// The parts of a schema that are looked at for one value. References may form a circle.
const MAX_VISITS: usize = 256;

const ANNOTATIONS: [&str; 9] = [
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$defs",
    "definitions",
    "$schema",
    "$comment",
];

/// The keywords that say nothing of a string, and the two that bound its length.
const BESIDE_TEXT: [&str; 14] = [
    "type",
    "minLength",
    "maxLength",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::text) struct Kinds(u8);

impl Kinds {
    pub const STRING: Self = Self(1);
    pub const ANY: Self = Self(0b11_1111);
    /// Any value, of which even a string is written as JSON.
    pub const JSON: Self = Self(0b111_1111);

    fn named(name: &Value) -> Self {
        const NAMES: [&[&str]; 6] =
            [&["string"], &["number", "integer"], &["boolean"], &["null"], &["array"], &["object"]];
        let bit = NAMES.iter().position(|names| names.iter().any(|known| name == known));
        bit.map_or(Self::ANY, |bit| Self(1 << bit))
    }

    pub fn of(value: &Value) -> Self {
        Self(match value {
            Value::String(_) => 1,
            Value::Number(_) => 2,
            Value::Bool(_) => 4,
            Value::Null => 8,
            Value::Array(_) => 16,
            Value::Object(_) => 32,
        })
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn union(all: impl Iterator<Item = Self>) -> Self {
        Self(all.fold(0, |union, kinds| union | kinds.0))
    }
}

/// One of the forms that a value may take.
pub(in crate::text) enum Alternative {
    /// Any string of so many characters.
    Text {
        least: u64,
        most: Option<u64>,
    },
    Literal(Value),
    /// A schema of one type, which is not the string.
    Other(Value),
}

/// The members of a plain object: each name, its schema, and whether it is required.
pub(in crate::text) struct Members<'a> {
    pub listed: Vec<(&'a str, &'a Value, bool)>,
    /// The schema of any member, if the object lists none.
    pub free: Option<&'a Value>,
}

#[derive(Clone, Copy)]
pub(in crate::text) struct Schema<'a> {
    pub root: &'a Value,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root }
    }

    /// The types of the member `key`. A grammar writes it as JSON if it has no plain alternatives.
    pub fn kinds(self, key: &str, is_enforced: bool) -> Kinds {
        let visits = Cell::new(MAX_VISITS);
        match self.member(self.root, key, &visits) {
            Some(member) if is_enforced && self.alternatives(member).is_none() => Kinds::JSON,
            Some(member) => self.kinds_of(member, &visits),
            None => Kinds::ANY,
        }
    }

    /// Says what `schema` allows, unless a string may have to meet more than a length.
    pub fn alternatives(self, schema: &Value) -> Option<Vec<Alternative>> {
        let (mut open, mut all) = (vec![schema], Vec::new());
        for _ in 0..MAX_VISITS {
            let Some(schema) = open.pop() else { return Some(all) };
            let has_only = |keywords: &[&str]| stray_keyword(schema, keywords).is_none();
            let literals = schema.get("const").map(std::slice::from_ref);
            if let Some(target) = self.target(schema).filter(|_| has_only(&["$ref"])) {
                open.push(target);
            } else if let Some(branches) =
                schema["anyOf"].as_array().filter(|_| has_only(&["anyOf"]))
            {
                open.extend(branches);
            } else if let Some(literals) = literals.or(schema["enum"].as_array().map(Vec::as_slice))
            {
                let kinds = schema.get("type").map_or(Kinds::ANY, named_kinds);
                let typed = literals.iter().filter(|literal| kinds.has(Kinds::of(literal)));
                let is_plain = has_only(&["type", "enum"]) || has_only(&["type", "const"]);
                all.extend(is_plain.then_some(typed)?.cloned().map(Alternative::Literal));
            } else if has_only(&[]) && *schema != false {
                all.push(Alternative::Text { least: 0, most: None });
            } else {
                for name in listed(schema.get("type")?) {
                    all.push(of_type(schema, name)?);
                }
            }
        }
        None
    }

    /// The members of the object that `schema` describes, or else the keyword that makes it more.
    pub fn members<'s>(self, schema: &'s Value) -> Result<Members<'s>, &'s str>
    where
        'a: 's,
    {
        let target =
            self.target(schema).filter(|_| stray_keyword(schema, &["$ref", "type"]).is_none());
        let schema = target.unwrap_or(schema);
        let plain = ["type", "properties", "required", "additionalProperties"];
        stray_keyword(schema, &plain).map_or(Ok(()), Err)?;
        let required = schema["required"].as_array().into_iter().flatten();
        let mut required: Vec<_> = required.filter_map(Value::as_str).collect();
        required.sort_unstable();
        required.dedup();
        let (properties, others) = (&schema["properties"], &schema["additionalProperties"]);
        let described = properties.as_object().into_iter().flatten();
        let described = described
            .map(|(key, value)| (&key[..], value, required.binary_search(&&key[..]).is_ok()));
        let undescribed = required.iter().filter(|&&key| properties.get(key).is_none());
        let listed: Vec<_> = described.chain(undescribed.map(|&key| (key, others, true))).collect();
        let is_free =
            listed.is_empty() && *others != false && (properties.is_null() || !others.is_null());
        Ok(Members { listed, free: is_free.then_some(others) })
    }

    /// The schema of the items, if that is all that `schema` says of a list.
    pub fn items(self, schema: &Value) -> Option<&Value> {
        let is_plain =
            schema["type"] == "array" && stray_keyword(schema, &["type", "items"]).is_none();
        schema.get("items").filter(|items| is_plain && items.is_object())
    }

    fn target(self, schema: &Value) -> Option<&'a Value> {
        self.root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    fn member(self, schema: &'a Value, key: &str, visits: &Cell<usize>) -> Option<&'a Value> {
        visits.set(visits.get().checked_sub(1)?);
        let branches = ["allOf", "anyOf", "oneOf"].map(|keyword| schema[keyword].as_array());
        let mut parts =
            self.target(schema).into_iter().chain(branches.into_iter().flatten().flatten());
        let member = schema["properties"].get(key);
        let member = member.or_else(|| parts.find_map(|part| self.member(part, key, visits)));
        member.or(schema.get("additionalProperties").filter(|others| others.is_object()))
    }

    /// Each keyword narrows the types.
    fn kinds_of(self, schema: &Value, visits: &Cell<usize>) -> Kinds {
        let Some(left) = visits.get().checked_sub(1) else { return Kinds::ANY };
        visits.set(left);
        let inner = |schema| self.kinds_of(schema, visits);
        let narrow = |(keyword, value): (&String, &Value)| match &keyword[..] {
            "type" if schema["nullable"] == true => {
                Kinds(named_kinds(value).0 | Kinds::of(&Value::Null).0)
            }
            "type" => named_kinds(value),
            "const" => Kinds::of(value),
            "enum" => Kinds::union(listed(value).iter().map(Kinds::of)),
            "$ref" => self.target(schema).map_or(Kinds::ANY, inner),
            "anyOf" | "oneOf" => {
                Kinds::union(listed(value).iter().map(|it| self.kinds_of(it, visits)))
            }
            "allOf" => {
                Kinds(listed(value).iter().fold(!0, |all, it| all & self.kinds_of(it, visits).0))
            }
            _ => Kinds::ANY,
        };
        let keywords = schema.as_object().into_iter().flatten();
        Kinds(keywords.map(narrow).fold(Kinds::ANY.0, |all, kinds| all & kinds.0))
    }
}

fn of_type(schema: &Value, name: &Value) -> Option<Alternative> {
    if name != "string" {
        let mut schema = schema.clone();
        schema["type"] = name.clone();
        return Some(Alternative::Other(schema));
    }
    let [least, most] = ["minLength", "maxLength"].map(|keyword| schema[keyword].as_u64());
    let text = Alternative::Text { least: least.unwrap_or(0), most };
    stray_keyword(schema, &BESIDE_TEXT).is_none().then_some(text)
}

fn named_kinds(names: &Value) -> Kinds {
    Kinds::union(listed(names).iter().map(Kinds::named))
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The first keyword that is neither `known` nor an annotation.
fn stray_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    let mut keywords = schema.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    keywords.find(|keyword| !known.contains(keyword) && !ANNOTATIONS.contains(keyword))
}

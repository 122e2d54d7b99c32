//! Reads the JSON of a request.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Error, Result};

/// The members of a JSON object, taken one by one, so that every refusal names its field. One that is
/// `null` counts as absent.
#[derive(Clone, Debug, Default)]
pub struct Fields {
    /// What goes before a field's name, as in `messages[2].`
    prefix: String,
    rest: Map<String, Value>,
}

impl Fields {
    /// Reads the object at `path`, which is empty for a whole request.
    pub fn new(path: &str, object: Value) -> Result<Self> {
        let Value::Object(mut rest) = object else {
            return Err(Error::field(path, "must be an object"));
        };
        rest.retain(|_, value| !value.is_null());
        Ok(Self { prefix: if path.is_empty() { String::new() } else { format!("{path}.") }, rest })
    }

    /// The whole path of the field `name`.
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The error of a field that is malformed.
    pub fn invalid(&self, name: &str, cause: impl Display) -> Error {
        Error::field(self.path(name), cause)
    }

    /// The error of a field that asks for something that is not there.
    pub fn unsupported(&self, name: &str, cause: impl Display) -> Error {
        Error::Unsupported { field: self.path(name), cause: cause.to_string() }
    }

    /// Takes a field as it is.
    pub fn take_value(&mut self, name: &str) -> Option<Value> {
        self.rest.shift_remove(name)
    }

    /// Takes a field of some type.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.take_value(name).map(serde_json::from_value);
        value.transpose().map_err(|error| self.invalid(name, format_args!("is not valid: {error}")))
    }

    /// Takes one that must be there.
    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    /// Takes one that is false by default.
    pub fn take_flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// Takes an integer within `range`.
    pub fn take_count(
        &mut self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let Some(value) = self.take_value(name) else { return Ok(None) };
        let refuse = || match (range.start(), range.end()) {
            (least, &usize::MAX) => format!("must be an integer of at least {least}, not {value}"),
            (least, most) => format!("must be an integer from {least} to {most}, not {value}"),
        };
        let count =
            value.as_u64().map(|count| count as usize).filter(|count| range.contains(count));
        count.map(Some).ok_or_else(|| self.invalid(name, refuse()))
    }

    /// Takes an object, which is empty if it is absent.
    pub fn take_object(&mut self, name: &str) -> Result<Self> {
        let object = self.take_value(name).unwrap_or_else(|| Map::new().into());
        Self::new(&self.path(name), object)
    }

    /// Takes a list of objects, which is empty if it is absent.
    pub fn take_objects(&mut self, name: &str) -> Result<Vec<Self>> {
        match self.take_value(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => self.objects(name, items),
            Some(_) => Err(self.invalid(name, "must be a list")),
        }
    }

    /// Takes a list of parts. A string stands for one of the type `text`.
    pub fn take_parts(&mut self, name: &str) -> Result<Option<Vec<Self>>> {
        let part = |text| Value::from_iter([("type", "text".into()), ("text", text)]);
        let parts = match self.take_value(name) {
            None => return Ok(None),
            Some(text @ Value::String(_)) => vec![part(text)],
            Some(Value::Array(parts)) => parts,
            Some(_) => return Err(self.invalid(name, "must be a string or a list of parts")),
        };
        self.objects(name, parts).map(Some)
    }

    /// For a feature that is not there: takes the field if it has one of the `neutral` values, which ask
    /// for nothing.
    pub fn allow_only(&mut self, name: &str, neutral: &[Value]) -> Result<()> {
        let is_same = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
        if self
            .take_value(name)
            .is_none_or(|value| neutral.iter().any(|other| is_same(&value, other)))
        {
            return Ok(());
        }
        Err(match &Vec::from_iter(neutral.iter().map(Value::to_string)).join(" or ")[..] {
            "" => self.unsupported(name, "is not supported"),
            neutral => {
                self.unsupported(name, format_args!("is not supported, except as {neutral}"))
            }
        })
    }

    /// A field that has not been taken.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.rest.get(name)
    }

    /// Whether the field is there, and has not been taken.
    pub fn has(&self, name: &str) -> bool {
        self.rest.contains_key(name)
    }

    /// All that has not been taken.
    pub fn into_rest(self) -> Map<String, Value> {
        self.rest
    }

    fn objects(&self, name: &str, items: Vec<Value>) -> Result<Vec<Self>> {
        let object = |(index, item)| Self::new(&format!("{}{name}[{index}]", self.prefix), item);
        items.into_iter().enumerate().map(object).collect()
    }
}

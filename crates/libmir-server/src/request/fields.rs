//! Takes an object's fields one by one, so that every refusal names its field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// A field that is `null` counts as absent.
pub struct Fields {
    /// What goes before a field's name, as in `messages[2].`
    prefix: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn root(body: Value) -> Result<Self> {
        match body {
            Value::Object(rest) => Ok(Self { prefix: String::new(), rest }),
            _ => Err(Error::bad_request("the body must be a JSON object")),
        }
    }

    pub fn at(path: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(rest) => Ok(Self::left(path, rest)),
            _ => Err(Error::invalid(path, "must be an object")),
        }
    }

    /// The fields that another reader has left of the object at `path`.
    pub fn left(path: &str, rest: Map<String, Value>) -> Self {
        Self { prefix: format!("{path}."), rest }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, cause: impl Display) -> Error {
        Error::invalid(&self.path(name), cause)
    }

    pub fn take_value(&mut self, name: &str) -> Option<Value> {
        self.rest.swap_remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.take_value(name).map(serde_json::from_value);
        value.transpose().map_err(|error| self.invalid(name, error))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub fn take_flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub fn take_count(
        &mut self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let Some(value) = self.take_value(name) else { return Ok(None) };
        let count = value.as_u64().map(|count| count as usize);
        let refuse = || match (range.start(), range.end()) {
            (least, &usize::MAX) => format!("must be an integer of at least {least}, not {value}"),
            (least, most) => format!("must be an integer from {least} to {most}, not {value}"),
        };
        let count = count.filter(|count| range.contains(count));
        count.map(Some).ok_or_else(|| self.invalid(name, refuse()))
    }

    /// For a feature that is not there: takes the field if its value asks for nothing.
    pub fn allow_only(&mut self, name: &str, neutral: &[Value]) -> Result<()> {
        if self.take_value(name).is_none_or(|value| neutral.contains(&value)) {
            return Ok(());
        }
        let neutral = Vec::from_iter(neutral.iter().map(Value::to_string)).join(" or ");
        Err(self.unsupported(name, format_args!("is not supported, except as {neutral}")))
    }

    /// Refuses whatever was not taken.
    pub fn finish(self) -> Result<()> {
        match self.rest.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(self.unsupported(name, "is not supported")),
            None => Ok(()),
        }
    }

    pub fn unsupported(&self, name: &str, cause: impl Display) -> Error {
        self.invalid(name, cause).with_code("unsupported_parameter")
    }
}

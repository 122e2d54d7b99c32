//! Typed, range-checked access to `config.json`.

pub(crate) mod listed_tokens;
mod rope;
pub(crate) mod vocabulary;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, file};

pub(crate) const MAIN_FILE: &str = "config.json";
/// The largest context or window, in tokens.
pub(crate) const MAX_CONTEXT: usize = 1 << 30;
/// How many characters of a refused value an error shows.
const SHOWN_CHARACTERS: usize = 80;

/// A JSON object of settings. A null setting counts as unset, and one of the wrong kind is an error
/// that names it.
#[derive(Clone, Debug)]
pub struct Config {
    file: &'static str,
    settings: Map<String, Value>,
}

impl Default for Config {
    fn default() -> Self {
        Self { file: MAIN_FILE, settings: Map::new() }
    }
}

impl From<Config> for Value {
    fn from(config: Config) -> Self {
        config.settings.into()
    }
}

impl Config {
    /// `file` says in errors where the settings are from.
    pub(crate) fn new(file: &'static str, settings: Map<String, Value>) -> Self {
        Self { file, settings }
    }

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        Self::read_file(folder, MAIN_FILE)
    }

    pub(crate) fn read_file(folder: &Path, file: &'static str) -> Result<Self> {
        Ok(Self { file, settings: file::read_json(&folder.join(file))? })
    }

    pub(crate) fn parse(json: &str) -> Result<Self> {
        Ok(Self {
            file: MAIN_FILE,
            settings: file::parse_json(MAIN_FILE.as_ref(), json.as_bytes())?,
        })
    }

    /// A copy of those of `keys` that are set.
    pub(crate) fn only(&self, keys: &[&str]) -> Self {
        let settings = keys.iter().filter_map(|&key| Some((key.into(), self.get(key)?.clone())));
        Self { file: self.file, settings: settings.collect() }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.settings.keys().map(String::as_str)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.settings.is_empty()
    }

    /// Fills in absent settings. An explicit null stays, since it turns a feature off.
    #[must_use]
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        if let Value::Object(defaults) = defaults {
            for (key, value) in defaults {
                self.settings.entry(key).or_insert(value);
            }
        }
        self
    }

    /// Fills in absent and null settings from `other`.
    #[cfg(feature = "text")]
    pub(crate) fn or(mut self, other: Self) -> Self {
        self.settings.retain(|_, value| !value.is_null());
        self.with_defaults(other.into())
    }

    pub(crate) fn with(mut self, key: &str, value: Value) -> Self {
        self.settings.insert(key.into(), value);
        self
    }

    /// A setting of any kind.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.settings.get(key).filter(|value| !value.is_null())
    }

    /// A nested object, such as `text_config`.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        self.typed(key, "an object", |value| {
            Some(Self { file: self.file, settings: value.as_object()?.clone() })
        })
    }

    /// True or false.
    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// A string.
    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    /// A list of strings.
    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| {
            value.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    /// A list of whole numbers.
    pub fn indices(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.typed(key, "a list of whole numbers", parse)
    }

    /// A whole number in `least..=most`.
    pub fn whole(&self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        self.typed(key, &format!("a whole number from {least} to {most}"), |value| {
            let number = value.as_f64().filter(|number| number.fract() == 0.0)?;
            (least as f64..=most as f64).contains(&number).then_some(number as usize)
        })
    }

    /// A whole number in `1..=most`.
    pub fn size(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.whole(key, 1, most)
    }

    /// A positive number.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a positive number", |value| {
            Some(value.as_f64()? as f32).filter(|number| number.is_normal() && *number > 0.0)
        })
    }

    /// Like [`size`](Self::size), for a setting that must be there.
    pub fn required_size(&self, key: &str, most: usize) -> Result<usize> {
        self.size(key, most)?.ok_or_else(|| self.invalid(key, "a positive whole number"))
    }

    /// Like [`positive`](Self::positive), for a setting that must be there.
    pub fn required_positive(&self, key: &str) -> Result<f32> {
        self.positive(key)?.ok_or_else(|| self.invalid(key, "a positive number"))
    }

    /// The error for a setting that is not what is `expected`.
    pub fn invalid(&self, key: &str, expected: impl Into<String>) -> Error {
        Error::InvalidSetting {
            file: self.file,
            key: key.into(),
            expected: expected.into(),
            actual: self.show(key),
        }
    }

    /// The error for a setting that would change the result, and is not among what is `supported`.
    pub fn unsupported(&self, key: &str, supported: impl Into<String>) -> Error {
        Error::Unsupported {
            file: self.file,
            key: key.into(),
            value: self.show(key),
            supported: supported.into(),
        }
    }

    /// A setting that `convert` reads, or else refuses as not being what is `expected`.
    pub(crate) fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let convert = |value| convert(value).ok_or_else(|| self.invalid(key, expected));
        self.get(key).map(convert).transpose()
    }

    fn show(&self, key: &str) -> String {
        let text = self.get(key).map_or_else(|| "missing".into(), Value::to_string);
        match text.char_indices().nth(SHOWN_CHARACTERS) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text,
        }
    }
}

/// Reads a setting as a `T`. Some tools write whole numbers as `4096.0`.
pub(crate) fn parse<T: DeserializeOwned>(value: &Value) -> Option<T> {
    fn plain(value: &Value) -> Value {
        match (value, value.as_f64()) {
            (Value::Array(items), _) => items.iter().map(plain).collect(),
            (_, Some(number)) if number == (number as i64) as f64 => (number as i64).into(),
            _ => value.clone(),
        }
    }
    serde_json::from_value(plain(value)).ok()
}

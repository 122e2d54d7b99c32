use std::fmt::{Debug, Display};
use std::fs;
use std::path::{Path, PathBuf};

use libmir_models::text::TextModel;
use libmir_models::{Checkpoint, Result};
use serde_json::Value;
use tempfile::NamedTempFile;

pub const MODELS: &str = "../../fixtures/models";
/// Where the counts of tensors and keys lie, and where the first key does.
pub const TENSOR_COUNT: usize = 8;
pub const KEY_COUNT: usize = 16;
const KEYS: usize = 24;
const ALIGNMENT: usize = 32;

pub fn model(name: &str) -> PathBuf {
    Path::new(MODELS).join(format!("gguf-{name}"))
}

pub fn sample(file: &str) -> PathBuf {
    Path::new("../../fixtures/gguf").join(file)
}

#[track_caller]
pub fn assert_refused(result: Result<impl Debug, impl Display>, cause: &str) {
    let error = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

/// The bytes of a file, to edit.
#[derive(Clone)]
pub struct Draft(pub Vec<u8>);

impl Draft {
    pub fn of(path: impl AsRef<Path>) -> Self {
        Self(fs::read(path).unwrap())
    }

    pub fn of_model(name: &str) -> Self {
        Self::of(model(name).join("model.gguf"))
    }

    /// The first byte behind the name of a key or a tensor.
    pub fn behind(&self, name: &str) -> Option<usize> {
        let name = string(name);
        Some(self.0.windows(name.len()).position(|bytes| bytes == name)? + name.len())
    }

    pub fn with_bytes(mut self, position: usize, bytes: &[u8]) -> Self {
        self.0[position..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Overwrites what lies `offset` bytes behind a name.
    pub fn with_field(self, name: &str, offset: usize, bytes: &[u8]) -> Self {
        let position = self.behind(name).unwrap() + offset;
        self.with_bytes(position, bytes)
    }

    /// The names must be equally long.
    pub fn renamed(self, name: &str, new: &str) -> Self {
        let position = self.behind(name).unwrap() - name.len();
        self.with_bytes(position, new.as_bytes())
    }

    /// These keys take the place of its own, and a null removes one.
    pub fn with_keys(mut self, keys: &Value) -> Self {
        let (mut pairs, mut count) = (Vec::new(), 1);
        for (key, value) in keys.as_object().unwrap() {
            if self.behind(key).is_some() {
                self = self.renamed(key, &key.to_uppercase());
            }
            if !value.is_null() {
                pairs.extend([string(key), typed(value)].concat());
                count += 1;
            }
        }
        // One more key keeps the tensors aligned.
        pairs.extend(string("filler"));
        let length = pairs.len() + typed(&"".into()).len();
        pairs.extend(typed(&" ".repeat(length.next_multiple_of(ALIGNMENT) - length).into()));
        self.0.splice(KEYS..KEYS, pairs);
        count += u64::from_le_bytes(self.0[KEY_COUNT..KEYS].try_into().unwrap());
        self.with_bytes(KEY_COUNT, &count.to_le_bytes())
    }

    pub fn save(&self) -> NamedTempFile {
        let file = NamedTempFile::with_suffix(".gguf").unwrap();
        fs::write(&file, &self.0).unwrap();
        file
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.save())
    }

    pub fn text(&self) -> libmir_models::text::Result<TextModel> {
        TextModel::open(self.save())
    }
}

fn string(text: &str) -> Vec<u8> {
    [&text.len().to_le_bytes(), text.as_bytes()].concat()
}

/// A value behind the number of its type.
fn typed(value: &Value) -> Vec<u8> {
    let (kind, bytes): (u32, Vec<u8>) = match value {
        Value::Bool(flag) => (7, vec![(*flag).into()]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let items = Vec::from_iter(items.iter().map(typed));
            let start = [&items[0][..4], &items.len().to_le_bytes()].concat();
            (9, start.into_iter().chain(items.iter().flat_map(|it| it[4..].to_vec())).collect())
        }
        _ => match value.as_i64() {
            Some(number) => (11, number.to_le_bytes().into()),
            None => (12, value.as_f64().unwrap().to_le_bytes().into()),
        },
    };
    [&kind.to_le_bytes()[..], &bytes].concat()
}

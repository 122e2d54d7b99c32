//! The keys and values of a file. Lists stay in the file until they are asked for.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::reader::Reader;
use crate::Result;
use crate::config::Config;
use crate::weights::Stored;

/// Stands for the file's name in the errors of settings.
pub(super) const ORIGIN: &str = "GGUF metadata";
const LIST: u32 = 9;
/// The type of a token that only fills the embedding's rows.
const UNUSED_TOKEN: f64 = 5.0;

pub(crate) struct Metadata {
    /// Every key. A list is there as a text that gives its length.
    pub(crate) values: Config,
    pub(crate) path: PathBuf,
    lists: HashMap<String, List>,
    file: Arc<Stored>,
}

#[derive(Clone, Copy)]
struct List {
    kind: Kind,
    len: u64,
    start: usize,
}

/// The type of one value. Numbers come with their bytes.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsigned(u64),
    Signed(u64),
    Float(u64),
    Flag,
    Text,
}

impl Metadata {
    /// Reads `count` pairs with a `reader` of `file`.
    pub(super) fn read(reader: &mut Reader, count: u64, file: &Arc<Stored>) -> Result<Self> {
        let (mut values, mut lists) = (Map::new(), HashMap::new());
        for _ in 0..count {
            let key = reader.name()?;
            let value = match reader.u32()? {
                LIST => {
                    let list = List::pass(reader, key)?;
                    lists.insert(key.into(), list);
                    format!("a list of {}", list.len).into()
                }
                id => Kind::of(id, reader, key)?.read(reader)?,
            };
            if values.insert(key.into(), value).is_some() {
                return Err(reader.malformed(format!("it has the key `{key}` twice")));
            }
        }
        let (values, path) = (Config::new(ORIGIN, values), Path::to_owned(reader.path));
        Ok(Self { values, path, lists, file: Arc::clone(file) })
    }

    pub(super) fn is_list(&self, key: &str) -> bool {
        self.lists.contains_key(key)
    }

    /// The items of a list of numbers or flags.
    pub(crate) fn numbers(&self, key: &str) -> Result<impl Iterator<Item = f64> + use<'_>> {
        let (List { kind, len, .. }, mut reader) = self.list(key, false)?;
        let number = |value: Value| value.as_f64().or(value.as_bool().map(f64::from));
        Ok((0..len)
            .map_while(move |_| Some(number(kind.read(&mut reader).ok()?).unwrap_or(f64::NAN))))
    }

    /// The items of a list of strings.
    #[cfg(feature = "text")]
    pub(crate) fn texts(
        &self,
        key: &str,
    ) -> Result<impl Iterator<Item = std::borrow::Cow<'_, str>> + use<'_>> {
        let (List { len, .. }, mut reader) = self.list(key, true)?;
        Ok((0..len).map_while(move |_| reader.string().ok().map(String::from_utf8_lossy)))
    }

    /// How many tokens there are, without the unused ones at the end.
    pub(crate) fn used_tokens(&self) -> Option<usize> {
        let types = self.numbers("tokenizer.ggml.token_type").ok()?;
        types.zip(1..).filter(|&(kind, _)| kind != UNUSED_TOKEN).last().map(|(_, count)| count)
    }

    fn list(&self, key: &str, is_text: bool) -> Result<(List, Reader<'_>)> {
        let expected = if is_text { "a list of strings" } else { "a list of numbers" };
        let list = self.lists.get(key).filter(|list| (list.kind == Kind::Text) == is_text);
        let list = *list.ok_or_else(|| self.values.invalid(key, expected))?;
        Ok((list, Reader { path: &self.path, bytes: &self.file, position: list.start }))
    }
}

impl List {
    /// Checks that the file holds a list, and moves on behind it.
    fn pass(reader: &mut Reader, key: &str) -> Result<Self> {
        let kind = Kind::of(reader.u32()?, reader, key)?;
        let (len, start) = (reader.u64()?, reader.position);
        match kind {
            Kind::Text => (0..len).try_for_each(|_| reader.string().map(drop))?,
            Kind::Flag => drop(reader.take(len)?),
            Kind::Unsigned(bytes) | Kind::Signed(bytes) | Kind::Float(bytes) => {
                reader.take(len.saturating_mul(bytes))?;
            }
        }
        Ok(Self { kind, len, start })
    }
}

impl Kind {
    fn of(id: u32, reader: &Reader, key: &str) -> Result<Self> {
        Ok(match id {
            0 | 2 | 4 => Self::Unsigned(1 << (id / 2)),
            1 | 3 | 5 => Self::Signed(1 << (id / 2)),
            6 => Self::Float(4),
            7 => Self::Flag,
            8 => Self::Text,
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            LIST => return Err(reader.malformed(format!("`{key}` is a list of lists"))),
            _ => return Err(reader.malformed(format!("`{key}` has the unknown type {id}"))),
        })
    }

    fn read(self, reader: &mut Reader) -> Result<Value> {
        // A null would count as unset.
        let float = |it: f64| if it.is_finite() { Value::from(it) } else { it.to_string().into() };
        Ok(match self {
            Self::Unsigned(bytes) => reader.unsigned(bytes)?.into(),
            Self::Signed(bytes) => {
                let spare = 64 - 8 * bytes;
                ((reader.unsigned(bytes)? << spare).cast_signed() >> spare).into()
            }
            Self::Float(4) => float(f32::from_bits(reader.u32()?).into()),
            Self::Float(_) => float(f64::from_bits(reader.u64()?)),
            Self::Flag => (reader.unsigned(1)? != 0).into(),
            Self::Text => String::from_utf8_lossy(reader.string()?).into(),
        })
    }
}

//! One file: its metadata, and where its tensors lie.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::metadata::Metadata;
use super::paths::MAGIC;
use super::reader::Reader;
use crate::ggml::{GgmlType, Rows};
use crate::weights::{Stored, Tensor};
use crate::{Error, Result, file};

const MAX_KEYS: u64 = 1 << 12;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_AXES: u32 = 4;
const ALIGNMENT: &str = "general.alignment";
const USUAL_ALIGNMENT: usize = 32;
const MAX_ALIGNMENT: usize = 1 << 30;

pub(super) struct Container {
    pub(super) metadata: Metadata,
    pub(super) tensors: BTreeMap<String, Entry>,
    /// The size of the file.
    pub(super) bytes: usize,
}

/// A tensor as it is stored.
pub(super) struct Entry {
    /// The outermost axis comes first. None is empty.
    pub(super) shape: Vec<usize>,
    pub(super) rows: Rows,
    bytes: Range<usize>,
    file: Arc<Stored>,
}

/// What the header says of a tensor.
struct Listing<'a> {
    name: &'a str,
    shape: Vec<usize>,
    kind: &'static GgmlType,
    offset: u64,
}

/// That of the GGUF model which `path` stands for, if it stands for one.
#[cfg(feature = "text")]
pub(crate) fn metadata_at(path: &Path) -> Result<Option<Metadata>> {
    super::paths::find(path)?.map(|file| Ok(Container::open(&file)?.metadata)).transpose()
}

impl Container {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(Stored::Mapped(file::map(path)?));
        let mut reader = Reader { path, bytes: &file, position: 0 };
        check_version(&mut reader)?;
        let tensor_count = count(&mut reader, "tensors", MAX_TENSORS)?;
        let key_count = count(&mut reader, "keys", MAX_KEYS)?;
        let metadata = Metadata::read(&mut reader, key_count, &file)?;
        let listings = (0..tensor_count).map(|_| Listing::read(&mut reader));
        let listings = listings.collect::<Result<Vec<_>>>()?;

        let alignment = metadata.values.size(ALIGNMENT, MAX_ALIGNMENT)?.unwrap_or(USUAL_ALIGNMENT);
        let start = reader.position.next_multiple_of(alignment) as u64;
        let ends = listings.iter().map(|listing| listing.bytes(start).end);
        let (expected, actual) = (ends.max().unwrap_or(0), file.len() as u64);
        if expected > actual {
            return Err(Error::Truncated { path: path.into(), expected, actual });
        }
        let mut tensors = BTreeMap::new();
        for listing in listings {
            let (bytes, Listing { name, shape, kind, .. }) = (listing.bytes(start), listing);
            let (rows, file) = (Rows::new(kind, shape[shape.len() - 1]), Arc::clone(&file));
            let bytes = bytes.start as usize..bytes.end as usize;
            if tensors.insert(name.into(), Entry { shape, rows, bytes, file }).is_some() {
                return Err(reader.malformed(format!("it has the tensor `{name}` twice")));
            }
        }
        Ok(Self { metadata, tensors, bytes: file.len() })
    }
}

impl Entry {
    /// Its bytes as `rows` read them, in a shape of the same size.
    pub(super) fn tensor(&self, shape: Vec<usize>, rows: Rows) -> Tensor {
        Tensor::converted(shape, rows, &self.file, self.bytes.clone())
    }
}

impl<'a> Listing<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let (name, axes) = (reader.name()?, reader.u32()?);
        if !(1..=MAX_AXES).contains(&axes) {
            return Err(reader.malformed(format!("tensor `{name}` has {axes} dimensions")));
        }
        let mut shape =
            (0..axes).map(|_| Ok(reader.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        let kind = GgmlType::find(reader.u32()?).map_err(|actual| {
            let expected = format!("one of {}", GgmlType::names().join(", "));
            Error::TensorType { name: name.into(), expected, actual }
        })?;
        let is_whole = shape[0].is_multiple_of(kind.elements);
        shape.reverse();
        if !is_whole || shape.contains(&0) {
            let kind = kind.name;
            let reason = format!("tensor `{name}` has shape {shape:?}, which {kind} cannot have");
            return Err(reader.malformed(reason));
        }
        Ok(Self { name, shape, kind, offset: reader.u64()? })
    }

    /// Its place in a file whose data begins at `start`. One that overflows ends past any file.
    fn bytes(&self, start: u64) -> Range<u64> {
        let elements = self.shape.iter().fold(1_u64, |all, &len| all.saturating_mul(len as u64));
        let len = (elements / self.kind.elements as u64).saturating_mul(self.kind.bytes as u64);
        let first = start.saturating_add(self.offset);
        first..first.saturating_add(len)
    }
}

fn check_version(reader: &mut Reader) -> Result<()> {
    if reader.take(MAGIC.len() as u64)? != MAGIC {
        return Err(reader.malformed("it does not start as a GGUF file does"));
    }
    match reader.u32()? {
        2 | 3 => Ok(()),
        other if matches!(other.swap_bytes(), 2 | 3) => Err(reader.malformed("it is big-endian")),
        other => Err(reader.malformed(format!("it is of GGUF version {other}, and not 2 or 3"))),
    }
}

fn count(reader: &mut Reader, items: &str, most: u64) -> Result<u64> {
    let count = reader.u64()?;
    if count > most {
        return Err(reader.malformed(format!("it has {count} {items}, over the limit of {most}")));
    }
    Ok(count)
}

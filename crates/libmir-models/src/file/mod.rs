//! Opens the files of a model's folder.

mod python_json;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use memmap2::Mmap;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

const MAX_JSON_BYTES: u64 = 64 << 20;
const LFS_SIGNATURE: &[u8] = b"version https://git-lfs";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads what Python would, so also `Infinity` and `NaN`.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| unreadable(path, cause))?;
    if bytes.len() as u64 > MAX_JSON_BYTES {
        return Err(malformed(path, format!("it is over the limit of {MAX_JSON_BYTES} bytes")));
    }
    parse_json(path, &bytes)
}

/// `path` names the bytes in errors.
pub(crate) fn parse_json<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    refuse_lfs_pointer(path, text)?;
    let text = str::from_utf8(text).map_err(|error| malformed(path, error))?;
    let read = serde_json::from_str(text);
    let read = read.or_else(|_| serde_json::from_str(&python_json::standardize(text)));
    read.map_err(|error| malformed(path, error))
}

pub(crate) fn optional_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    let path = folder.join(name);
    path.exists().then(|| read_json(&path)).transpose()
}

#[allow(unsafe_code, reason = "a mapping spares the host a copy of the model")]
pub(crate) fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
    // SAFETY: the mapping is read-only and is read as plain bytes. `Checkpoint::open` requires
    // that nobody changes the file while it is mapped.
    let bytes = unsafe { Mmap::map(&file) }.map_err(|cause| unreadable(path, cause))?;
    refuse_lfs_pointer(path, &bytes)?;
    Ok(bytes)
}

pub(crate) fn malformed(path: &Path, reason: impl ToString) -> Error {
    Error::Malformed { path: path.to_owned(), reason: reason.to_string() }
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    Error::Io { path: path.to_owned(), cause }
}

fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(LFS_SIGNATURE) {
        return Err(Error::LfsPointer { path: path.to_owned() });
    }
    Ok(())
}

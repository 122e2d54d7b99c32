//! Reads a header from front to back. No length is believed before the file is seen to hold it.

use std::path::Path;

use crate::{Error, Result, file};

/// Far above any in use, and short enough to show in an error.
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub(super) path: &'a Path,
    pub(super) bytes: &'a [u8],
    pub(super) position: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let (start, actual) = (self.position, self.bytes.len() as u64);
        let expected = len.saturating_add(start as u64);
        if expected > actual {
            return Err(Error::Truncated { path: self.path.into(), expected, actual });
        }
        self.position = expected as usize;
        Ok(&self.bytes[start..self.position])
    }

    /// An unsigned number of up to eight bytes.
    pub(super) fn unsigned(&mut self, bytes: u64) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)))
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        Ok(self.unsigned(4)? as u32)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.unsigned(8)
    }

    pub(super) fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.u64()?;
        self.take(len)
    }

    /// That of a key or a tensor.
    pub(super) fn name(&mut self) -> Result<&'a str> {
        let start = self.position;
        let is_name =
            |name: &&str| name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control);
        str::from_utf8(self.string()?).ok().filter(is_name).ok_or_else(|| {
            self.malformed(format!(
                "there is no name of up to {MAX_NAME_BYTES} bytes at byte {start}"
            ))
        })
    }

    pub(super) fn malformed(&self, reason: impl ToString) -> Error {
        file::malformed(self.path, reason)
    }
}

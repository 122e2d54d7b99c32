//! Brings one file into the cache.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use super::cache::{Cache, Entry, open_to_append};
use super::checksum::Checksum;
use super::client::{Client, Remote, Tail};
use super::error::{HubError, Result};
use super::retry::{Errand, Failure};
use crate::progress::FileStage;

/// Times that a whole file may arrive wrong. The first may be due to what an earlier run left.
const ROUNDS: usize = 3;
const CHUNK_BYTES: usize = 128 << 10;

pub struct Download<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a Cache,
    pub entry: Entry<'a>,
    pub remote: Remote,
    pub errand: Errand<'a>,
}

impl Download<'_> {
    /// Makes the entry the file that the Hub has described. What was there stays until then.
    pub fn run(mut self) -> Result<()> {
        let (path, blob) = (self.entry.path(), self.cache.blob(&self.remote.etag));
        // A cache that was copied without its links has no blobs, and may be read-only.
        if !path.is_symlink() && self.is_right(&path)? {
            self.entry.record();
            return Ok(());
        }
        let _lock = self.cache.lock(&self.remote.etag, || self.errand.tell(FileStage::Waiting))?;
        if !self.entry.is_recorded() {
            if !self.is_right(&blob)? {
                self.replace(&blob)?;
            }
            self.entry.link(&self.remote.etag)?;
            self.entry.record();
        }
        Ok(())
    }

    fn replace(&mut self, blob: &Path) -> Result<()> {
        let path = blob.with_added_extension("incomplete");
        let mut part = Part { file: open_to_append(&path)?, path: &path };
        // Without a checksum, nothing could show that an earlier run's bytes are wrong.
        if Checksum::of_etag(&self.remote.etag).is_none() {
            part.truncate(0)?;
        }
        for _ in 0..ROUNDS {
            self.complete(&mut part)?;
            if self.is_right(&path)? {
                let stored = part.file.sync_all().and_then(|()| fs::rename(&path, blob));
                return stored.map_err(HubError::at(blob));
            }
            part.truncate(0)?;
        }
        let cause = "what arrives does not match the size and checksum that the Hub gave";
        Err(HubError::transfer(self.entry.name, cause))
    }

    fn complete(&mut self, part: &mut Part) -> Result<()> {
        let mut furthest = part.len()?;
        while let Err(failure) = self.extend(part) {
            if part.len()? > furthest {
                furthest = part.len()?;
                self.errand.reset();
            }
            self.errand.pause_after(failure)?;
        }
        Ok(())
    }

    /// Appends what one request gives.
    fn extend(&self, part: &mut Part) -> Result<(), Failure> {
        let (total, held) = (self.remote.size, part.len()?);
        if total.is_some_and(|total| held >= total) {
            return Ok(());
        }
        let Tail { start, length, bytes } =
            self.client.get(self.entry.commit, self.entry.name, held)?;
        if let Some((length, total)) = length.zip(total)
            && length != total - start
        {
            let wanted = total - start;
            return Err(Failure::passing(format_args!("{length} bytes were offered for {wanted}")));
        }
        part.truncate(start)?;

        let mut bytes = bytes.take(total.map_or(u64::MAX, |total| total - start));
        let (mut chunk, mut done) = (vec![0; CHUNK_BYTES], start);
        let broken = |error| Failure::passing(format_args!("the transfer broke off ({error})"));
        while let count @ 1.. = bytes.read(&mut chunk).map_err(broken)? {
            part.file.write_all(&chunk[..count]).map_err(HubError::at(part.path))?;
            done += count as u64;
            self.errand.tell(FileStage::Downloading { done, total });
        }
        match total {
            Some(total) if done < total => {
                Err(Failure::passing(format_args!("it ended after {done} of {total} bytes")))
            }
            _ => Ok(()),
        }
    }

    /// Whether there is a file at `path` with all that the Hub has said of this one.
    fn is_right(&self, path: &Path) -> Result<bool> {
        let has_size = |file: fs::Metadata| self.remote.size.is_none_or(|size| size == file.len());
        if !fs::metadata(path).is_ok_and(has_size) {
            return Ok(false);
        }
        let Some(checksum) = Checksum::of_etag(&self.remote.etag) else { return Ok(true) };
        let progress = |done, total| self.errand.tell(FileStage::Checking { done, total });
        checksum.matches(path, progress).map_err(HubError::at(path))
    }
}

/// The start of a blob. It outlives a failed run, so that the next one resumes it.
struct Part<'a> {
    file: File,
    path: &'a Path,
}

impl Part<'_> {
    fn len(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(HubError::at(self.path))?.len())
    }

    fn truncate(&mut self, bytes: u64) -> Result<()> {
        self.file.set_len(bytes).map_err(HubError::at(self.path))
    }
}

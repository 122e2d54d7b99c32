//! One model's part of the cache. All but `.checked` is laid out as `huggingface_hub` does it:
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock
//! models--OWNER--NAME/
//!     blobs/ETAG               a file's content, and ETAG.incomplete while it arrives
//!     snapshots/COMMIT/FILE    a link to its blob
//!     refs/REVISION            the commit of a branch or tag
//!     .no_exist/COMMIT/FILE    the commit has no such file
//!     .checked/COMMIT/FILE     the size and time that the file had when its checksum matched
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use libmir_runtime::Uuid;

use super::checksum::Checksum;
use super::error::{HubError, Result};
use super::names::{ModelId, is_word};
use super::settings::Hub;

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
    /// The first of these that can be written holds the records of checked files.
    records: Vec<PathBuf>,
}

/// One file of one commit.
pub struct Entry<'a> {
    cache: &'a Cache,
    pub commit: &'a str,
    pub name: &'a str,
}

/// What the cache knows of an entry.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// It has matched its checksum.
    Sound,
    /// It is there, but only the Hub knows what it should be.
    Unproven,
    Damaged,
    /// The commit has no such file.
    Absent,
    /// Nobody has asked for it.
    Unknown,
}

impl Cache {
    pub fn new(hub: &Hub, id: ModelId) -> Self {
        let folder = format!("models--{}--{}", id.owner, id.name);
        let root = hub.cache.join(&folder);
        let elsewhere = hub.assets.iter().map(|it| it.join("libmir").join(&folder).join("checked"));
        let records = [root.join(".checked")].into_iter().chain(elsewhere).collect();
        Self { root, locks: hub.cache.join(".locks").join(folder), records }
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_word(commit))
    }

    /// Like every note to later runs, this is left out in a cache that cannot be written.
    pub fn set_commit(&self, revision: &str, commit: &str) {
        if revision != commit && self.commit_of(revision).as_deref() != Some(commit) {
            let _ =
                self.replace(&self.root.join("refs").join(revision), |to| fs::write(to, commit));
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn entry<'a>(&'a self, commit: &'a str, name: &'a str) -> Entry<'a> {
        Entry { cache: self, commit, name }
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    /// Waits until no other process writes this blob. The lock ends with the file, or the process.
    pub fn lock(&self, etag: &str, on_wait: impl FnOnce()) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let file = open_to_append(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock()
            }
            outcome => outcome.map_err(io::Error::from),
        }
        .map_err(HubError::at(&path))?;
        Ok(file)
    }

    /// Puts what `make` makes at `path` in one step, so that no reader sees a part of it.
    fn replace(&self, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let draft = self.root.join(format!("{}.tmp", Uuid::new_v4()));
        create_parent(path)?;
        make(&draft).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
            let _ = fs::remove_file(&draft);
        })
    }
}

impl Entry<'_> {
    pub fn path(&self) -> PathBuf {
        self.under(&self.cache.root.join("snapshots"))
    }

    /// Hashes the file, unless it is unchanged since its last check.
    pub fn state(&self, progress: impl Fn(u64, u64)) -> Result<State> {
        let path = self.path();
        if !path.exists() {
            return Ok(match (path.is_symlink(), self.absence().exists()) {
                (true, _) => State::Damaged,
                (false, true) => State::Absent,
                (false, false) => State::Unknown,
            });
        }
        if self.is_recorded() {
            return Ok(State::Sound);
        }
        let blob = fs::read_link(&path).unwrap_or_default();
        let etag =
            blob.file_name().filter(|_| blob.parent().is_some_and(|it| it.ends_with("blobs")));
        let Some(checksum) = etag.and_then(|etag| Checksum::of_etag(etag.to_str()?)) else {
            return Ok(State::Unproven);
        };
        if !checksum.matches(&path, progress).map_err(HubError::at(&path))? {
            return Ok(State::Damaged);
        }
        self.record();
        Ok(State::Sound)
    }

    pub fn is_recorded(&self) -> bool {
        let mut records = self.cache.records.iter().map(|it| fs::read_to_string(self.under(it)));
        self.stamp().is_some_and(|stamp| records.any(|record| record.is_ok_and(|it| it == stamp)))
    }

    /// Notes that the file, as it is now, has matched its checksum.
    pub fn record(&self) {
        let Some(stamp) = self.stamp() else { return };
        let _ = self.cache.records.iter().any(|it| write(&self.under(it), &stamp).is_ok());
    }

    pub fn record_absence(&self) {
        let _ = write(&self.absence(), "");
    }

    /// The link is relative, so that the cache can be moved or mounted elsewhere.
    pub fn link(&self, etag: &str) -> Result<()> {
        let (path, up) = (self.path(), "../".repeat(1 + self.name.split('/').count()));
        let linked = self.cache.replace(&path, |link| symlink(format!("{up}blobs/{etag}"), link));
        linked.map_err(HubError::at(&path))
    }

    fn stamp(&self) -> Option<String> {
        let file = fs::metadata(self.path()).ok()?;
        Some(format!("{} {}.{:09}\n", file.len(), file.mtime(), file.mtime_nsec()))
    }

    fn absence(&self) -> PathBuf {
        self.under(&self.cache.root.join(".no_exist"))
    }

    fn under(&self, folder: &Path) -> PathBuf {
        folder.join(self.commit).join(self.name)
    }
}

/// Creates the file and its folders if need be.
pub fn open_to_append(path: &Path) -> Result<File> {
    let open = |()| File::options().create(true).append(true).open(path);
    create_parent(path).and_then(open).map_err(HubError::at(path))
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    create_parent(path).and_then(|()| fs::write(path, text))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

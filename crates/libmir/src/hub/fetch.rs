//! Decides between the Hub and the cache.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cache::{Cache, Entry, State};
use super::client::{Client, Listing};
use super::download::Download;
use super::error::{HubError, Result};
use super::files::{CONFIG, Odds, gather};
use super::names::{MAIN, ModelId, is_commit, stays_inside};
use super::retry::{Failure, Retries};
use super::settings::Hub;
use crate::needs::Needs;
use crate::progress::{FileStage, Observer};

/// The folder of a snapshot whose needed files are all there and sound.
///
/// A cached model costs one request, which asks for the revision's commit. If that fails, or the
/// newer commit cannot be had, the cached one is used.
pub(crate) fn fetch(
    hub: &Hub,
    id: ModelId,
    revision: &str,
    needs: Needs,
    observer: &Observer,
) -> Result<PathBuf> {
    if !stays_inside(revision) {
        return Err(HubError::NoRevision(revision.into()));
    }
    let fetch = Fetch { hub, cache: Cache::new(hub, id), revision, needs, observer };
    if hub.offline {
        return Ok(fetch.cached()?.folder);
    }
    if is_commit(revision)
        && let Ok(Cached { folder, is_certain: true }) = fetch.cached()
    {
        return Ok(folder);
    }
    let client = Client::new(hub, id)?;
    let fall_back = |error: &HubError| {
        let Cached { folder, .. } = fetch.cached().ok()?;
        observer.note(format_args!("using the cached {id}, which may be out of date: {error}"));
        Some(folder)
    };

    let commit = match fetch.latest_commit(&client) {
        Ok(commit) => commit,
        Err(Failure::Lasting(error @ HubError::NoRevision(_))) => return Err(error),
        Err(Failure::Lasting(error)) => return fall_back(&error).ok_or(error),
        Err(Failure::Passing { cause, pause }) => {
            if let Some(folder) = fall_back(&HubError::transfer(CONFIG, &cause)) {
                return Ok(folder);
            }
            fetch.work_on(CONFIG, |retries| {
                retries.pause_after(Failure::Passing { cause, pause })?;
                retries.run(|| fetch.latest_commit(&client))
            })?
        }
    };
    fetch.update(&client, &commit).or_else(|error| match fetch.cached_commit() {
        Some(cached) if cached != commit => fall_back(&error).ok_or(error),
        _ => Err(error),
    })
}

struct Fetch<'a> {
    hub: &'a Hub,
    cache: Cache,
    revision: &'a str,
    needs: Needs,
    observer: &'a Observer,
}

struct Cached {
    folder: PathBuf,
    /// Whether the Hub could add nothing to what is known of this commit.
    is_certain: bool,
}

impl Fetch<'_> {
    fn cached_commit(&self) -> Option<String> {
        let pinned = is_commit(self.revision).then(|| self.revision.into());
        pinned.or_else(|| self.cache.commit_of(self.revision))
    }

    fn cached(&self) -> Result<Cached> {
        let unknown = || HubError::NotCached(format!("revision `{}`", self.revision));
        let commit = self.cached_commit().ok_or_else(unknown)?;
        let (folder, is_certain) = (self.cache.snapshot(&commit), AtomicBool::new(true));
        gather(&folder, self.needs, |file, odds| {
            let state = self.work_on(file, |_| self.state(&self.cache.entry(&commit, file)))?;
            is_certain.fetch_and(matches!(state, State::Sound | State::Absent), Ordering::Relaxed);
            match state {
                State::Sound | State::Unproven => Ok(true),
                State::Damaged => Err(HubError::Damaged(file.into())),
                State::Unknown if odds == Odds::Likely => Err(HubError::NotCached(file.into())),
                State::Unknown | State::Absent => Ok(false),
            }
        })?;
        Ok(Cached { folder, is_certain: is_certain.into_inner() })
    }

    fn latest_commit(&self, client: &Client) -> Result<String, Failure> {
        match client.list(self.revision, CONFIG)? {
            Listing::Present(remote) => Ok(remote.commit),
            Listing::Absent { .. } if self.revision == MAIN => Err(HubError::NoModel.into()),
            Listing::Absent { .. } => {
                Err(HubError::NoFile(format!("{CONFIG} at revision `{}`", self.revision)).into())
            }
        }
    }

    /// The revision moves to the commit only once all of that is there.
    fn update(&self, client: &Client, commit: &str) -> Result<PathBuf> {
        let folder = self.cache.snapshot(commit);
        gather(&folder, self.needs, |file, _| {
            let entry = self.cache.entry(commit, file);
            self.work_on(file, |retries| self.obtain(client, &entry, retries))
        })?;
        self.cache.set_commit(self.revision, commit);
        Ok(folder)
    }

    /// Whether the commit has the file.
    fn obtain(&self, client: &Client, entry: &Entry, retries: &mut Retries) -> Result<bool> {
        let state = self.state(entry)?;
        if let State::Sound | State::Absent = state {
            return Ok(state == State::Sound);
        }
        match retries.run(|| client.list(entry.commit, entry.name))? {
            Listing::Present(remote) => {
                let Self { cache, observer, .. } = self;
                Download { client, cache, entry, remote: &remote, observer }.run(retries)?;
                Ok(true)
            }
            Listing::Absent { .. } if state == State::Damaged => Err(HubError::transfer(
                entry.name,
                "the cached copy is damaged, and there is no other",
            )),
            Listing::Absent { is_final } => {
                if is_final {
                    entry.record_absence();
                }
                Ok(state == State::Unproven)
            }
        }
    }

    fn state(&self, entry: &Entry) -> Result<State> {
        entry.state(|done, total| {
            self.observer.file(entry.name, FileStage::Checking { done, total })
        })
    }

    /// Does all the work on one file, and then reports its end.
    fn work_on<T>(&self, file: &str, work: impl FnOnce(&mut Retries) -> T) -> T {
        let outcome = work(&mut Retries::new(file, self.hub.first_pause, self.observer));
        self.observer.file(file, FileStage::Ended);
        outcome
    }
}

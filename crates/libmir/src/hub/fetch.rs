//! Decides between the Hub and the cache.

use std::path::PathBuf;

use super::cache::Cache;
use super::client::{Client, Contents, FILE_LIST, Listing};
use super::error::{HubError, Result};
use super::files::{CONFIG, Order, gather};
use super::names::{MAIN, ModelId, is_commit, stays_inside};
use super::retry::{Errand, Failure};
use super::settings::Hub;
use super::shards::Names;
use super::supply::{Offline, Online, Snapshot};
use crate::progress::Observer;

/// The folder of a snapshot whose needed files are all there and sound, or the GGUF file in it.
///
/// A cached model costs one request, which asks for the revision's commit. If that fails, or the
/// newer commit cannot be had, the cached one is used.
pub(crate) fn fetch(hub: &Hub, id: ModelId, order: Order, observer: &Observer) -> Result<PathBuf> {
    let revision = order.revision;
    if !stays_inside(revision) {
        return Err(HubError::NoRevision(revision.into()));
    }
    let fetch = Fetch { hub, cache: Cache::new(hub, id), order, observer };
    if hub.offline {
        return Ok(fetch.cached()?.path);
    }
    if is_commit(revision)
        && let Ok(Cached { path, is_certain: true }) = fetch.cached()
    {
        return Ok(path);
    }
    let client = Client::new(hub, id)?;
    let fall_back = |error: &HubError| {
        let Cached { path, .. } = fetch.cached().ok()?;
        observer.note(format_args!("using the cached {id}, which may be out of date: {error}"));
        Some(path)
    };

    let asked = if order.tag.is_some() { FILE_LIST } else { CONFIG };
    let (commit, names) = match fetch.latest_commit(&client) {
        Ok(latest) => latest,
        Err(Failure::Lasting(error @ HubError::NoRevision(_))) => return Err(error),
        Err(Failure::Lasting(error)) => return fall_back(&error).ok_or(error),
        Err(Failure::Passing { cause, pause }) => {
            if let Some(path) = fall_back(&HubError::transfer(asked, &cause)) {
                return Ok(path);
            }
            let mut errand = Errand::new(asked, hub.first_pause, observer);
            errand.pause_after(Failure::Passing { cause, pause })?;
            errand.persist(|| fetch.latest_commit(&client))?
        }
    };
    fetch.update(&client, &commit, names.as_ref()).or_else(|error| {
        let has_older = fetch.cached_commit().is_some_and(|cached| cached != commit);
        if has_older || error.is_read_only() { fall_back(&error).ok_or(error) } else { Err(error) }
    })
}

struct Fetch<'a> {
    hub: &'a Hub,
    cache: Cache,
    order: Order<'a>,
    observer: &'a Observer,
}

struct Cached {
    path: PathBuf,
    /// Whether the Hub could add nothing to what is known of this commit.
    is_certain: bool,
}

impl Fetch<'_> {
    fn cached_commit(&self) -> Option<String> {
        let pinned = is_commit(self.order.revision).then(|| self.order.revision.into());
        pinned.or_else(|| self.cache.commit_of(self.order.revision))
    }

    fn cached(&self) -> Result<Cached> {
        let unknown = || HubError::NotCached(format!("revision `{}`", self.order.revision));
        let commit = self.cached_commit().ok_or_else(unknown)?;
        let folder = self.cache.snapshot(&commit);
        let supply = Offline { snapshot: self.snapshot(&commit), has_guessed: false.into() };
        let path = gather(&supply, &folder, self.order).map_err(|error| match error {
            HubError::NoVariant { tag, .. } => HubError::NotCached(format!("the file of `{tag}`")),
            error => error,
        })?;
        Ok(Cached { path, is_certain: !supply.has_guessed.into_inner() })
    }

    /// A repository of GGUF files need have no config, so its commit comes with the names of its files.
    fn latest_commit(&self, client: &Client) -> Result<(String, Option<Names>), Failure> {
        if self.order.tag.is_some() {
            let Contents { commit, names } = client.contents(self.order.revision)?;
            return Ok((commit.ok_or(HubError::NoList)?, Some(names)));
        }
        match client.list(self.order.revision, CONFIG)? {
            Listing::Present(remote) => Ok((remote.commit, None)),
            Listing::Absent { .. } if self.order.revision == MAIN => Err(HubError::NoModel.into()),
            Listing::Absent { .. } => {
                Err(HubError::NoFile(format!("{CONFIG} at revision `{}`", self.order.revision))
                    .into())
            }
        }
    }

    /// The revision moves to the commit only once all of that is there.
    fn update(&self, client: &Client, commit: &str, names: Option<&Names>) -> Result<PathBuf> {
        let supply = Online { snapshot: self.snapshot(commit), client, names };
        let path = gather(&supply, &self.cache.snapshot(commit), self.order)?;
        self.cache.set_commit(self.order.revision, commit);
        Ok(path)
    }

    fn snapshot<'a>(&'a self, commit: &'a str) -> Snapshot<'a> {
        Snapshot { hub: self.hub, cache: &self.cache, commit, observer: self.observer }
    }
}

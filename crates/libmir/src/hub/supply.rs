//! The files of one commit, from the cache alone or with the Hub's help.

use std::sync::atomic::{AtomicBool, Ordering};

use super::cache::{Cache, Entry, State};
use super::client::{Client, FILE_LIST, Listing};
use super::download::Download;
use super::error::{HubError, Result};
use super::files::{Odds, Supply};
use super::retry::Errand;
use super::settings::Hub;
use super::shards::{self, Names};
use crate::progress::{FileStage, Observer};

#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub hub: &'a Hub,
    pub cache: &'a Cache,
    pub commit: &'a str,
    pub observer: &'a Observer,
}

impl<'a> Snapshot<'a> {
    fn examine(&self, file: &'a str) -> Result<(Errand<'a>, Entry<'a>, State)> {
        let errand = Errand::new(file, self.hub.first_pause, self.observer);
        let entry = self.cache.entry(self.commit, file);
        let state = entry.state(|done, total| errand.tell(FileStage::Checking { done, total }))?;
        Ok((errand, entry, state))
    }
}

pub struct Offline<'a> {
    pub snapshot: Snapshot<'a>,
    /// Set if the Hub might have said more than the cache knows.
    pub has_guessed: AtomicBool,
}

impl Supply for Offline<'_> {
    fn obtain(&self, file: &str, odds: Odds) -> Result<bool> {
        let (.., state) = self.snapshot.examine(file)?;
        self.has_guessed
            .fetch_or(!matches!(state, State::Sound | State::Absent), Ordering::Relaxed);
        match state {
            State::Sound | State::Unproven => Ok(true),
            State::Damaged => Err(HubError::Damaged(file.into())),
            State::Unknown if odds == Odds::Likely => Err(HubError::NotCached(file.into())),
            State::Unknown | State::Absent => Ok(false),
        }
    }

    fn names(&self) -> Result<Names> {
        self.has_guessed.store(true, Ordering::Relaxed);
        Ok(shards::under(&self.snapshot.cache.snapshot(self.snapshot.commit)))
    }
}

pub struct Online<'a> {
    pub snapshot: Snapshot<'a>,
    pub client: &'a Client<'a>,
    /// The commit's files, if they have been listed.
    pub names: Option<&'a Names>,
}

impl Supply for Online<'_> {
    fn obtain(&self, file: &str, _: Odds) -> Result<bool> {
        let Self { snapshot: Snapshot { cache, commit, .. }, client, .. } = self;
        let (mut errand, entry, state) = self.snapshot.examine(file)?;
        if let State::Sound | State::Absent = state {
            return Ok(state == State::Sound);
        }
        match errand.persist(|| client.list(commit, file))? {
            Listing::Present(remote) => {
                Download { client, cache, entry, remote, errand }.run().map(|()| true)
            }
            Listing::Absent { .. } if state == State::Damaged => {
                Err(HubError::transfer(file, "the cached copy is damaged, and there is no other"))
            }
            Listing::Absent { is_final } => {
                if is_final {
                    entry.record_absence();
                }
                Ok(state == State::Unproven)
            }
        }
    }

    fn names(&self) -> Result<Names> {
        if let Some(names) = self.names {
            return Ok(names.clone());
        }
        let Snapshot { hub, commit, observer, .. } = self.snapshot;
        let mut errand = Errand::new(FILE_LIST, hub.first_pause, observer);
        Ok(errand.persist(|| self.client.contents(commit))?.names)
    }
}

//! Tries again after a failure that may pass.

use std::thread;
use std::time::Duration;

use super::error::{HubError, Result};
use crate::progress::{FileStage, Observer, Progress};

const RETRIES: u32 = 5;

/// The longest pause that a server may ask for. It is the window of the Hub's rate limits.
const MAX_PAUSE: Duration = Duration::from_secs(300);

pub enum Failure {
    /// `pause` is the least that the server asked for.
    Passing {
        cause: String,
        pause: Duration,
    },
    Lasting(HubError),
}

impl Failure {
    pub fn passing(cause: impl ToString) -> Self {
        Self::Passing { cause: cause.to_string(), pause: Duration::ZERO }
    }

    pub fn into_error(self, file: &str) -> HubError {
        match self {
            Self::Passing { cause, .. } => HubError::transfer(file, cause),
            Self::Lasting(error) => error,
        }
    }
}

impl From<HubError> for Failure {
    fn from(error: HubError) -> Self {
        Self::Lasting(error)
    }
}

/// The work on one file. It counts the failures, and tells the observer of each stage and of its end.
pub struct Errand<'a> {
    file: &'a str,
    first_pause: Duration,
    observer: &'a Observer,
    failures: u32,
}

impl<'a> Errand<'a> {
    pub fn new(file: &'a str, first_pause: Duration, observer: &'a Observer) -> Self {
        Self { file, first_pause, observer, failures: 0 }
    }

    pub fn tell(&self, stage: FileStage) {
        self.observer.tell(Progress::File { name: self.file, stage });
    }

    /// Repeats `attempt` until it succeeds, or has failed for good.
    pub fn persist<T>(&mut self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.pause_after(failure)?,
            }
        }
    }

    /// Waits until the next attempt is due, or gives the error if there should be none.
    pub fn pause_after(&mut self, failure: Failure) -> Result<()> {
        match failure {
            Failure::Passing { cause, pause } if self.failures < RETRIES && pause <= MAX_PAUSE => {
                self.tell(FileStage::Retrying { cause: &cause });
                thread::sleep(pause.max(self.first_pause.saturating_mul(1 << self.failures)));
                self.failures += 1;
                Ok(())
            }
            failure => Err(failure.into_error(self.file)),
        }
    }

    /// Forgets the failures so far. A download that advances may break any number of times.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        self.tell(FileStage::Ended);
    }
}

//! What finding and loading a model tell their caller on the way.

use std::fmt;
use std::sync::Arc;

/// News of a load. It may come from several threads at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// One of the model's files is on its way.
    File {
        /// Its name within the model.
        name: &'a str,
        /// What is happening to it.
        stage: FileStage<'a>,
    },
    /// Weights are being copied to the device.
    Weights {
        /// The work done, in any unit.
        done: u64,
        /// All the work.
        total: u64,
    },
    /// A sentence that a user should see, such as why the CPU was taken.
    Note(&'a str),
}

/// What is happening to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileStage<'a> {
    /// Another process is fetching it.
    Waiting,
    /// Its bytes are arriving.
    Downloading {
        /// The bytes so far.
        done: u64,
        /// Its size, if the server has said.
        total: Option<u64>,
    },
    /// A request has failed, and will be made again after a pause.
    Retrying {
        /// Why it failed.
        cause: &'a str,
    },
    /// It is being hashed.
    Checking {
        /// The bytes so far.
        done: u64,
        /// Its size.
        total: u64,
    },
    /// Work on it has ended, well or not.
    Ended,
}

/// Who hears of progress. By default notes go to `tracing` as warnings, and the rest nowhere.
#[derive(Clone)]
pub(crate) struct Observer(Arc<dyn Fn(Progress) + Send + Sync>);

impl Observer {
    pub fn new(observe: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self(Arc::new(observe))
    }

    pub fn tell(&self, progress: Progress) {
        (self.0)(progress);
    }

    pub fn note(&self, text: impl fmt::Display) {
        self.tell(Progress::Note(&text.to_string()));
    }
}

impl Default for Observer {
    fn default() -> Self {
        Self::new(|progress| {
            if let Progress::Note(text) = progress {
                tracing::warn!("{text}");
            }
        })
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Observer").finish_non_exhaustive()
    }
}

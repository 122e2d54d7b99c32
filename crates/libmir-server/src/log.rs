//! What the server tells its operator. It never holds the text of a request or of an answer.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use libmir_runtime::Usage;

/// So many unknown fields are remembered, by so many characters.
const MAX_FIELDS: usize = 256;
const MAX_NAME_CHARACTERS: usize = 64;

/// One request's line, which is written when the last clone is dropped.
#[derive(Clone)]
pub struct Record(Arc<Mutex<Line>>);

pub struct Line {
    route: String,
    started: Instant,
    /// There is none if the client left before the response began.
    pub status: Option<u16>,
    pub cause: Option<String>,
    pub usage: Usage,
    first_token: Option<Duration>,
}

impl Record {
    pub fn new(route: String) -> Self {
        let (status, cause, usage, first_token) = Default::default();
        Self(Arc::new(
            Line { route, started: Instant::now(), status, cause, usage, first_token }.into(),
        ))
    }

    pub fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Line {
    pub fn note_first_token(&mut self) {
        self.first_token.get_or_insert(self.started.elapsed());
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Usage { prompt_tokens, cached_tokens, generated_tokens, .. } = self.usage;
        tracing::info!(
            status = self.status,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            first_token_ms = self.first_token.map(|time| time.as_millis()),
            total_ms = self.started.elapsed().as_millis(),
            cause = self.cause.as_deref().or(self.status.is_none().then_some(LEFT)),
            "{}",
            self.route
        );
    }
}

pub const LEFT: &str = "the client left";

/// The fields that requests have had and the server does not know.
#[derive(Default)]
pub struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    /// Logs each that is new.
    pub fn note<'a>(&self, names: impl Iterator<Item = &'a String>) {
        for name in names.take(MAX_FIELDS) {
            let name: String = name.chars().take(MAX_NAME_CHARACTERS).collect();
            let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if seen.len() < MAX_FIELDS && seen.insert(name.clone()) {
                tracing::warn!("the field {name:?} is not known, and is ignored");
            }
        }
    }
}

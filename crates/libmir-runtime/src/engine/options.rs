//! What an engine is told, and what it tells of itself.

use crate::backend::MAX_DRAFTS;

/// How an [`Engine`](super::Engine) schedules. Its sizes are those of its executor's
/// [`Limits`](crate::backend::Limits).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Whether a prompt reuses the pages of earlier requests that began alike. Default: on.
    pub prefix_cache: bool,
    /// While this many requests wait to start, others are refused. Default: no bound.
    pub max_waiting: Option<usize>,
    /// Whether requests draft by [`Lookup`](super::Lookup), where neither they nor the executor have another
    /// drafter. Default: off.
    pub lookup: bool,
    /// The drafts that are asked for in each step. Default: as many as are worth their time, by the
    /// acceptance and the durations of recent steps.
    pub draft_length: Option<usize>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { prefix_cache: true, max_waiting: None, lookup: false, draft_length: None }
    }
}

impl EngineOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`prefix_cache`](Self::prefix_cache).
    #[must_use]
    pub fn with_prefix_cache(mut self, prefix_cache: bool) -> Self {
        self.prefix_cache = prefix_cache;
        self
    }

    /// Sets [`max_waiting`](Self::max_waiting).
    #[must_use]
    pub fn with_max_waiting(self, max_waiting: usize) -> Self {
        Self { max_waiting: Some(max_waiting), ..self }
    }

    /// Sets [`lookup`](Self::lookup).
    #[must_use]
    pub fn with_lookup(self, lookup: bool) -> Self {
        Self { lookup, ..self }
    }

    /// Sets [`draft_length`](Self::draft_length).
    #[must_use]
    pub fn with_draft_length(self, drafts: usize) -> Self {
        Self { draft_length: Some(drafts), ..self }
    }
}

/// An engine's load now, and its totals since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Requests that hold pages.
    pub running: usize,
    /// Requests that have not started, or were preempted.
    pub waiting: usize,
    /// Whole pages' worth of blocks that no request holds.
    pub free_pages: usize,
    /// Those of the free pages that still hold a cached prefix.
    pub cached_pages: usize,
    /// Steps enqueued.
    pub steps: u64,
    /// Times that a request had to give up its pages.
    pub preemptions: u64,
    /// Requests that started from cached or forked pages.
    pub prefix_hits: u64,
    /// Prompt tokens of the requests that have started.
    pub prompt_tokens: u64,
    /// Those of them that were not computed again.
    pub cached_tokens: u64,
    /// Drafts that were verified, by their place among those of a sequence in a step.
    pub drafts: [u64; MAX_DRAFTS],
    /// Those of them that were accepted.
    pub accepted_drafts: [u64; MAX_DRAFTS],
}

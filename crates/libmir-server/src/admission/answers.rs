//! A request that the engine has taken.

use std::iter;
use std::sync::Arc;
use std::time::Instant;

use libmir_runtime::{Update, Updates};

use crate::budget::Share;
use crate::error::{Error, Result};
use crate::metrics::Metrics;

/// The most updates that one call takes, so that other tasks get their turn.
const MAX_BURST: usize = 128;

/// Dropping it cancels the answers that have not ended.
pub struct Answers {
    updates: Updates,
    /// The field of the prompt, which a refusal names.
    field: &'static str,
    /// Until the first update arrives.
    queued: Option<Instant>,
    metrics: Arc<Metrics>,
    _prompt_memory: Share,
}

impl Answers {
    pub(super) async fn accepted(
        mut updates: Updates,
        field: &'static str,
        prompt_memory: Share,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let queued = Some(Instant::now());
        updates.accepted().await.map_err(|error| Error::of_engine(field, error))?;
        Ok(Self { updates, field, queued, metrics, _prompt_memory: prompt_memory })
    }

    pub fn are_over(&self) -> bool {
        self.updates.is_over()
    }

    /// Waits for an update, and takes those behind it too.
    pub async fn next(&mut self) -> Result<Vec<Update>> {
        tokio::task::coop::consume_budget().await;
        let first = self.updates.recv().await.transpose();
        let first = first.map_err(|error| Error::of_engine(self.field, error))?;
        if let Some(queued) = self.queued.take() {
            self.metrics.first_token_seconds.observe(queued.elapsed().as_secs_f64());
        }
        let others = iter::from_fn(|| self.updates.try_recv());
        Ok(first.into_iter().chain(others).take(MAX_BURST).collect())
    }
}

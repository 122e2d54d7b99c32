//! A request that the engine has taken.

use std::iter;
use std::sync::Arc;
use std::time::Instant;

use libmir_runtime::{Event, Update, Updates, Usage};

use crate::budget::Share;
use crate::error::{Error, Result};
use crate::log::{LEFT, Record};
use crate::metrics::Metrics;

/// The most updates that one call takes, so that other tasks get their turn.
const MAX_BURST: usize = 128;

/// What a response may repeat of a prompt. The tokens and the text are kept only if it does.
#[derive(Clone, Default)]
pub struct Sent {
    pub length: usize,
    pub tokens: Arc<[u32]>,
    pub text: Arc<str>,
}

/// Dropping it cancels the answers that have not ended.
pub struct Answers {
    pub prompts: Vec<Sent>,
    pub(super) updates: Updates,
    /// The field of the prompt, which a refusal names.
    pub(super) field: &'static str,
    pub(super) answers_per_prompt: usize,
    /// Until the first update arrives.
    pub(super) queued: Option<Instant>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) record: Record,
    pub(super) _prompt_memory: Share,
}

impl Answers {
    /// Waits until the engine has taken them.
    pub(super) async fn accepted(mut self) -> Result<Self> {
        let accepted = self.updates.accepted().await;
        accepted.map_err(|error| Error::of_engine(self.field, error))?;
        self.record.line().usage.prompt_tokens +=
            self.prompts.iter().map(|sent| sent.length).sum::<usize>();
        Ok(self)
    }

    pub fn are_over(&self) -> bool {
        self.updates.is_over()
    }

    /// That of the whole request so far. A prompt counts once, however many answers it has.
    pub fn usage(&self) -> Usage {
        self.record.line().usage
    }

    /// Notes why a stream ends early.
    pub fn fail(&self, error: &Error) {
        self.record.line().cause = Some(error.cause());
    }

    /// Waits for an update, and takes those behind it too.
    pub async fn next(&mut self) -> Result<Vec<Update>> {
        tokio::task::coop::consume_budget().await;
        let first = self.updates.recv().await.transpose();
        let first = first.map_err(|error| Error::of_engine(self.field, error))?;
        let mut line = self.record.line();
        if let Some(queued) = self.queued.take() {
            self.metrics.first_token_seconds.observe(queued.elapsed().as_secs_f64());
            line.note_first_token();
        }
        let others = iter::from_fn(|| self.updates.try_recv());
        let updates: Vec<_> = first.into_iter().chain(others).take(MAX_BURST).collect();
        for Update { index, event, .. } in &updates {
            line.usage.generated_tokens += usize::from(matches!(event, Event::Token { .. }));
            if let Event::Finished { usage, .. } = event {
                line.usage.reasoning_tokens += usage.reasoning_tokens;
                line.usage.accepted_drafts += usage.accepted_drafts;
                let is_first = index.is_multiple_of(self.answers_per_prompt);
                line.usage.cached_tokens += if is_first { usage.cached_tokens } else { 0 };
            }
        }
        Ok(updates)
    }
}

impl Drop for Answers {
    fn drop(&mut self) {
        if !self.are_over() {
            self.record.line().cause.get_or_insert(LEFT.into());
        }
    }
}

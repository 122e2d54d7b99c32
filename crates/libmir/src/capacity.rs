//! Sizes a session for the requests that it will serve.

use std::cmp::Reverse;

use libmir_models::{Checkpoint, SessionPlan};
use libmir_runtime::SessionOptions;
use libmir_runtime::backend::MAX_DRAFTS;
use libmir_runtime::kv::KvElement;

use crate::error::{Error, Result};
use crate::weights::Weights;

/// What the CPU's pages take without a budget, unless one request needs more.
const CPU_KV_BYTES: usize = 2 << 30;
/// The copies of its states that a request leaves near its prompt's end, if pages are free.
const SNAPSHOTS: usize = 2;
/// With more drafts in a step, arithmetic and not memory sets its time.
const STEP_DRAFTS: usize = 128;

/// The default step is halved down to this, while that gives the KV pool a twentieth more.
const LEAN_STEP_TOKENS: usize = 2048;

/// The load that an engine is sized for. Its KV pool holds a full batch of whole contexts, or as
/// much of that as memory allows. In a smaller pool, requests wait for pages. If layers keep states,
/// those lie in the pool too, with room for the prefix cache's snapshots of them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacity {
    /// The most requests that run at once. Default: 256.
    pub max_batch: usize,
    /// The most tokens of a prompt and its answer. Default: the model's.
    pub max_context: Option<usize>,
    /// The most new tokens in a step, but for an image that has more.
    /// Default: [`STEP_TOKENS`](Self::STEP_TOKENS), which shrinks to as little as 2,048 where memory is short.
    pub max_step_tokens: Option<usize>,
    /// The most bytes of KV pages, on each rank. Default: a GPU's free memory, and on the CPU 2 GiB or one whole
    /// context.
    pub kv_budget: Option<u64>,
    /// The number type of stored keys and values. Default: BF16.
    pub kv_element: KvElement,
    /// Makes a request's logits the same to the bit however it is batched. Default: off.
    pub deterministic: bool,
    /// The requests, if they are known. The pool then takes only what the longest of them need.
    pub demands: Option<Vec<Demand>>,
}

/// The tokens of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// Those of its prompt.
    pub prompt: usize,
    /// The most that its answer may have.
    pub answer: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        let SessionOptions { kv_element, deterministic, .. } = SessionOptions::new();
        Self {
            max_batch: 256,
            max_context: None,
            max_step_tokens: None,
            kv_budget: None,
            kv_element,
            deterministic,
            demands: None,
        }
    }
}

impl Capacity {
    /// The highest [`max_batch`](Self::max_batch).
    pub const MAX_BATCH: usize = 4096;
    /// The default [`max_step_tokens`](Self::max_step_tokens). A routed model reads all its experts
    /// for each chunk of a prompt, so it gains from long ones, but other requests wait for each.
    pub const STEP_TOKENS: usize = 8192;

    /// The default capacity.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`max_batch`](Self::max_batch).
    #[must_use]
    pub fn with_max_batch(self, max_batch: usize) -> Self {
        Self { max_batch, ..self }
    }

    /// Sets [`max_context`](Self::max_context).
    #[must_use]
    pub fn with_max_context(self, max_context: usize) -> Self {
        Self { max_context: Some(max_context), ..self }
    }

    /// Sets [`max_step_tokens`](Self::max_step_tokens).
    #[must_use]
    pub fn with_max_step_tokens(self, max_step_tokens: usize) -> Self {
        Self { max_step_tokens: Some(max_step_tokens), ..self }
    }

    /// Sets [`kv_budget`](Self::kv_budget).
    #[must_use]
    pub fn with_kv_budget(self, bytes: u64) -> Self {
        Self { kv_budget: Some(bytes), ..self }
    }

    /// Sets [`kv_element`](Self::kv_element).
    #[must_use]
    pub fn with_kv_element(self, kv_element: KvElement) -> Self {
        Self { kv_element, ..self }
    }

    /// Sets [`deterministic`](Self::deterministic).
    #[must_use]
    pub fn with_deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Sets [`demands`](Self::demands).
    #[must_use]
    pub fn with_demands(self, demands: impl IntoIterator<Item = Demand>) -> Self {
        Self { demands: Some(demands.into_iter().collect()), ..self }
    }

    /// Refuses what no amount of memory could give this model. It needs no device.
    pub fn check(&self, checkpoint: &Checkpoint) -> Result<()> {
        let (asked, longest) = (self.context(checkpoint), checkpoint.spec().max_context);
        if asked > longest {
            return Err(Error::ContextTooLong { asked, longest });
        }
        if self.max_step_tokens == Some(0) {
            return Err(Error::EmptyStep);
        }
        if !(1..=Self::MAX_BATCH).contains(&self.max_batch) {
            return Err(Error::BatchSize { asked: self.max_batch, most: Self::MAX_BATCH });
        }
        Ok(SessionOptions::new().with_max_context(asked).check()?)
    }

    /// The options of a session, but for its pages.
    pub(crate) fn steps(&self, checkpoint: &Checkpoint, speculates: bool) -> SessionOptions {
        let (lengths, prompt_tokens) = self.batch(self.context(checkpoint));
        let longest = lengths.first().copied().unwrap_or(1);
        let sequences = lengths.len().max(1);
        let drafting_rows = if speculates { sequences * (1 + MAX_DRAFTS) } else { 0 };
        let most = self.max_step_tokens.unwrap_or(Self::STEP_TOKENS);
        let (chunk, image) =
            (prompt_tokens.max(drafting_rows).min(most).max(sequences), least_step(checkpoint));
        (SessionOptions::new().with_kv_element(self.kv_element))
            .with_deterministic(self.deterministic)
            .with_max_sequences(sequences)
            .with_chunk_rows(chunk)
            .with_max_rows(chunk.max(image.min(longest)))
            .with_max_step_drafts(if speculates { STEP_DRAFTS } else { MAX_DRAFTS })
            .with_max_context(longest)
    }

    /// The same, with the default step no longer than its scratch is worth.
    fn affordable_steps(&self, weights: &Weights, speculates: bool) -> SessionOptions {
        let steps =
            |tokens| self.clone().with_max_step_tokens(tokens).steps(weights.part(), speculates);
        if let Some(asked) = self.max_step_tokens {
            return steps(asked);
        }
        let pages = |tokens| weights.fitting_pages(&steps(tokens)).unwrap_or(Some(0));
        let (mut tokens, mut full) = (Self::STEP_TOKENS, pages(Self::STEP_TOKENS));
        while tokens > LEAN_STEP_TOKENS {
            let lean = pages(tokens / 2);
            if lean.zip(full).is_none_or(|(lean, full)| 20 * lean < 21 * full) {
                break;
            }
            (tokens, full) = (tokens / 2, lean);
        }
        steps(tokens)
    }

    pub(crate) fn fit(&self, weights: &Weights, speculates: bool) -> Result<SessionOptions> {
        let checkpoint = weights.part();
        self.check(checkpoint)?;
        let mut options = self.affordable_steps(weights, speculates);
        let (plan, (lengths, _)) =
            (checkpoint.plan(&options)?, self.batch(self.context(checkpoint)));
        let (pages, longest) = (|tokens| request_pages(&plan, tokens), options.max_context);
        let least_pages = plan.limits().pages_for(1, 1);
        let wanted = lengths.into_iter().map(pages).fold(0, usize::saturating_add).max(1);
        let fitting = |options: &_| weights.fitting_pages(options);
        // Lookup gives up its scratch where that makes room for the longest request, or for any.
        let room =
            |options: &_| fitting(options).ok().map(|it| it.is_none_or(|it| it >= pages(longest)));
        let lean = options.with_max_step_drafts(0);
        if checkpoint.drafter().is_none() && room(&lean) > room(&options) {
            options = lean;
        }
        let fitting = fitting(&options)?;
        let allowed = match (self.kv_budget, plan.page_bytes()) {
            (Some(budget), page_bytes) if budget < (least_pages * page_bytes) as u64 => {
                return Err(Error::BudgetTooSmall {
                    budget,
                    least_bytes: least_pages * page_bytes,
                });
            }
            (Some(budget), page_bytes) => {
                (budget as usize / page_bytes).min(fitting.unwrap_or(wanted))
            }
            (None, page_bytes) => fitting.unwrap_or(pages(longest).max(CPU_KV_BYTES / page_bytes)),
        };
        let options = options.with_page_count(wanted.min(allowed));
        if self.demands.is_some() {
            return Ok(options);
        }
        // With no context longer than the pool holds, a large `max_tokens` is cut off and not refused.
        let held = checkpoint.plan(&options)?.limits().longest_sequence(least_step(checkpoint));
        Ok(options.with_max_context(held.max(1)))
    }

    fn context(&self, checkpoint: &Checkpoint) -> usize {
        self.max_context.unwrap_or(checkpoint.spec().max_context)
    }

    /// The lengths of the largest batch, longest first, and the tokens of all prompts.
    fn batch(&self, context: usize) -> (Vec<usize>, usize) {
        let Some(demands) = &self.demands else {
            return (vec![context; self.max_batch], usize::MAX);
        };
        let length =
            |demand: &Demand| demand.prompt.saturating_add(demand.answer).clamp(1, context);
        let mut lengths: Vec<_> = demands.iter().map(length).collect();
        lengths.sort_unstable_by_key(|&length| Reverse(length));
        lengths.truncate(self.max_batch);
        (lengths, demands.iter().map(|demand| demand.prompt).fold(0, usize::saturating_add))
    }
}

/// The pages that a request of so many tokens takes, with its snapshots.
pub(crate) fn request_pages(plan: &SessionPlan, tokens: usize) -> usize {
    plan.limits().pages_for(tokens, plan.limits().max_rows) + SNAPSHOTS * plan.state_pages()
}

/// An image runs in one step.
fn least_step(checkpoint: &Checkpoint) -> usize {
    checkpoint.vision().map_or(1, |tower| tower.max_tokens)
}

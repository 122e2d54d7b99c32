//! Sizes a session for the requests that it will serve.

use std::cmp::Reverse;

use libmir_models::Checkpoint;
use libmir_runtime::SessionOptions;
use libmir_runtime::kv::KvElement;

use crate::error::{Error, Result};
use crate::weights::Weights;

/// What the CPU's pages take without a budget, unless one request needs more.
const CPU_KV_BYTES: usize = 2 << 30;

/// The load that an engine is sized for. Its KV pool holds a full batch of whole contexts, or as
/// much of that as memory allows. In a smaller pool, requests wait for pages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacity {
    /// The most requests that run at once. Default: 256.
    pub max_batch: usize,
    /// The most tokens of a prompt and its answer. Default: the model's.
    pub max_context: Option<usize>,
    /// The most new tokens in a step. Default: 2,048.
    pub max_step_tokens: usize,
    /// The most bytes of KV pages. Default: a GPU's free memory, and on the CPU 2 GiB or one whole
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
        let SessionOptions { max_rows, kv_element, deterministic, .. } = SessionOptions::new();
        Self {
            max_batch: 256,
            max_context: None,
            max_step_tokens: max_rows,
            kv_budget: None,
            kv_element,
            deterministic,
            demands: None,
        }
    }
}

impl Capacity {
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
        Self { max_step_tokens, ..self }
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
        let least = checkpoint.vision().map_or(1, |tower| tower.max_tokens);
        if self.max_step_tokens < least {
            return Err(Error::StepTooShort { least });
        }
        let options = SessionOptions::new().with_max_sequences(self.max_batch);
        Ok(options.with_max_context(asked).check()?)
    }

    pub(crate) fn fit(&self, checkpoint: &Checkpoint, weights: &Weights) -> Result<SessionOptions> {
        self.check(checkpoint)?;
        let context = self.context(checkpoint);
        let options = SessionOptions::new().with_kv_element(self.kv_element);
        let options = options.with_deterministic(self.deterministic);
        let pages = |tokens: usize| tokens.div_ceil(options.page_size);
        let Some(demands) = &self.demands else {
            let options = self.shape(options, self.max_batch, usize::MAX).with_max_context(context);
            let options =
                self.limit(options, pages(context).saturating_mul(self.max_batch), weights)?;
            // With no context longer than the pool, a large `max_tokens` is cut off and not refused.
            return Ok(
                options.with_max_context(context.min(options.page_count * options.page_size))
            );
        };

        let length =
            |demand: &Demand| demand.prompt.saturating_add(demand.answer).clamp(1, context);
        let mut lengths: Vec<_> = demands.iter().map(length).collect();
        lengths.sort_unstable_by_key(|&length| Reverse(length));
        lengths.truncate(self.max_batch);
        let prompts = demands.iter().map(|demand| demand.prompt).fold(0, usize::saturating_add);
        let options = self.shape(options, lengths.len().max(1), prompts);
        let options = options.with_max_context(lengths.first().copied().unwrap_or(1));
        self.limit(options, lengths.into_iter().map(pages).sum::<usize>().max(1), weights)
    }

    fn context(&self, checkpoint: &Checkpoint) -> usize {
        self.max_context.unwrap_or(checkpoint.spec().max_context)
    }

    fn shape(&self, options: SessionOptions, sequences: usize, prompts: usize) -> SessionOptions {
        let rows = prompts.min(self.max_step_tokens).max(sequences);
        options.with_max_sequences(sequences).with_max_rows(rows)
    }

    /// Gives `options` the pages that are wanted, as far as the budget and memory allow.
    fn limit(
        &self,
        options: SessionOptions,
        wanted: usize,
        weights: &Weights,
    ) -> Result<SessionOptions> {
        let page_bytes = weights.page_bytes(&options)?;
        let fitting = weights.gpu().map(|model| model.fitting_pages(&options)).transpose()?;
        let allowed = match self.kv_budget {
            Some(budget) if budget < page_bytes as u64 => {
                return Err(Error::BudgetTooSmall { budget, page_bytes });
            }
            Some(budget) => (budget as usize / page_bytes).min(fitting.unwrap_or(usize::MAX)),
            None => {
                let longest = options.max_context.div_ceil(options.page_size);
                fitting.unwrap_or(longest.max(CPU_KV_BYTES / page_bytes))
            }
        };
        Ok(options.with_page_count(wanted.min(allowed)))
    }
}

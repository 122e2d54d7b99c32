//! Sizes a session for the requests that it will serve.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use libmir_runtime::SessionOptions;

use crate::backend::Model;
use crate::session::MAX_BATCH;

/// What the CPU's pages take without a budget, unless one request needs more.
const CPU_KV_BYTES: usize = 2 << 30;

#[derive(clap::Args)]
pub struct PoolArgs {
    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value = "256")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_BATCH as u64))]
    max_batch: usize,
    /// The most memory for KV pages, as in 512MiB or 8GB [default: what is needed and free]
    #[arg(long, value_name = "SIZE", value_parser = |size: &str| parse_size::parse_size(size))]
    kv_budget: Option<u64>,
}

/// The tokens of one request.
pub struct Demand {
    pub prompt: usize,
    /// With the longest answer.
    pub total: usize,
}

impl PoolArgs {
    /// Gives `options` room for the largest requests to run together, as far as memory allows.
    pub fn size(
        &self,
        model: &Model,
        options: SessionOptions,
        mut demands: Vec<Demand>,
    ) -> Result<SessionOptions> {
        let prompt_tokens: usize = demands.iter().map(|demand| demand.prompt).sum();
        demands.sort_unstable_by_key(|demand| Reverse(demand.total));
        demands.truncate(self.max_batch);
        let sequences = demands.len().max(1);
        let options = options
            .with_max_sequences(sequences)
            .with_max_rows(prompt_tokens.min(options.max_rows).max(sequences))
            .with_max_context(demands.first().map_or(1, |longest| longest.total));

        let pages = demands.iter().map(|demand| demand.total.div_ceil(options.page_size));
        let wanted = pages.fold(0, usize::saturating_add).max(1);
        Ok(options.with_page_count(wanted.min(self.allowed_pages(model, &options)?)))
    }

    /// Gives `options` room for a full batch of whole contexts, as far as memory allows.
    pub fn fill(&self, model: &Model, options: SessionOptions) -> Result<SessionOptions> {
        let whole = |_| Demand { prompt: options.max_context, total: options.max_context };
        self.size(model, options, (0..self.max_batch).map(whole).collect())
    }

    fn allowed_pages(&self, model: &Model, options: &SessionOptions) -> Result<usize> {
        let (page_bytes, fitting) = (model.page_bytes(options)?, model.fitting_pages(options)?);
        let Some(budget) = self.kv_budget else {
            let longest = options.max_context.div_ceil(options.page_size);
            return Ok(fitting.unwrap_or(longest.max(CPU_KV_BYTES / page_bytes)));
        };
        let pages = budget as usize / page_bytes;
        ensure!(pages > 0, "--kv-budget is {budget} bytes, but one KV page takes {page_bytes}");
        Ok(pages.min(fitting.unwrap_or(pages)))
    }
}

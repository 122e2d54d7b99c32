use libmir_runtime::kv::BlockTable;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Attention, AttentionOperands, AttentionSettings, Batch};

use super::{PagedKvCache, PagedPrefillBatch};
use crate::{CudaBackend, Result};

/// Causal attention for a decode batch or a ragged one. It serves any cache of the same geometry.
#[derive(Debug)]
pub struct BatchedPagedAttentionBf16 {
    stream: Stream,
    attention: Attention,
    max_context: usize,
    max_sequences: usize,
}

impl BatchedPagedAttentionBf16 {
    /// See [`Attention::with_deterministic`].
    #[must_use]
    pub fn with_deterministic(self, is_deterministic: bool) -> Self {
        Self { attention: self.attention.with_deterministic(is_deterministic), ..self }
    }

    /// Enqueues attention from `queries` `[rows, query_heads, key_size]` to `output`
    /// `[rows, query_heads, value_size]`. The cache must already hold the batch's new tokens.
    pub fn execute(
        &mut self,
        queries: &DeviceBuffer<bf16>,
        cache: &PagedKvCache,
        batch: &impl AsRef<Batch>,
        settings: &AttentionSettings,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (batch, max_context, max_sequences) =
            (batch.as_ref(), self.max_context, self.max_sequences);
        let (sequences, tokens) = (batch.sequences(), batch.longest());
        if sequences > max_sequences {
            return Err(libmir_runtime::Error::TooManySequences { sequences, max_sequences }.into());
        }
        if tokens > max_context {
            return Err(libmir_runtime::Error::ContextExceeded { tokens, max_context }.into());
        }
        let mut operands =
            AttentionOperands { queries, cache: cache.pages(), batch, settings, output };
        Ok(self.attention.execute(&self.stream, &mut operands)?)
    }
}

/// Causal attention for one sequence, straight from its block table.
#[derive(Debug)]
pub struct PagedAttentionBf16 {
    attention: BatchedPagedAttentionBf16,
    batch: PagedPrefillBatch,
    query_width: usize,
}

impl PagedAttentionBf16 {
    /// Uploads `table` and enqueues attention. The rows of `queries` are the table's last tokens,
    /// which the cache must already hold. To capture a graph, use [`BatchedPagedAttentionBf16`].
    pub fn execute(
        &mut self,
        queries: &DeviceBuffer<bf16>,
        cache: &PagedKvCache,
        table: &BlockTable,
        settings: &AttentionSettings,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.batch.update(&[(queries.len().div_ceil(self.query_width), table)])?;
        self.attention.execute(queries, cache, &self.batch, settings, output)
    }
}

impl CudaBackend {
    /// Prepares attention for up to `max_batch` sequences, of up to `max_blocks` pages each.
    pub fn prepare_batched_paged_attention_bf16(
        &self,
        cache: &PagedKvCache,
        query_heads: usize,
        max_blocks: usize,
        max_batch: usize,
    ) -> Result<BatchedPagedAttentionBf16> {
        let layout = cache.pages().layout();
        Ok(BatchedPagedAttentionBf16 {
            stream: self.stream().clone(),
            attention: Attention::prepare(
                self.compiler(),
                self.pool(),
                self.stream(),
                layout,
                query_heads,
            )?,
            max_context: max_blocks.saturating_mul(cache.spec().page_size()),
            max_sequences: max_batch,
        })
    }

    /// Prepares attention for one sequence of up to `max_blocks` pages.
    pub fn prepare_paged_attention_bf16(
        &self,
        cache: &PagedKvCache,
        query_heads: usize,
        max_blocks: usize,
    ) -> Result<PagedAttentionBf16> {
        Ok(PagedAttentionBf16 {
            attention: self.prepare_batched_paged_attention_bf16(
                cache,
                query_heads,
                max_blocks,
                1,
            )?,
            batch: self.prepare_paged_prefill_batch(cache.spec(), max_blocks, 1)?,
            query_width: query_heads * cache.spec().key_size(),
        })
    }
}

use libmir_runtime::Error as RuntimeError;
use libmir_runtime::kv::{BlockTable, KvStorageSpec};
use mircuda::Stream;
use mircuda_ops::{Batch, BatchSequence};

use crate::{CudaBackend, Result};

/// The block tables of a ragged step on the device. One upload serves every layer.
#[derive(Debug)]
pub struct PagedPrefillBatch {
    stream: Stream,
    spec: KvStorageSpec,
    batch: Batch,
}

impl PagedPrefillBatch {
    /// Enqueues the upload of each sequence's number of new tokens, and of its table, which counts
    /// them. The sequences' rows follow each other in this order.
    pub fn update(&mut self, sequences: &[(usize, &BlockTable)]) -> Result<()> {
        let sequences = sequences.iter().map(|&(rows, table)| self.describe(rows, table));
        let sequences = sequences.collect::<Result<Vec<_>, _>>()?;
        Ok(self.batch.upload(&self.stream, &sequences, &[])?)
    }

    fn describe<'a>(
        &self,
        rows: usize,
        table: &'a BlockTable,
    ) -> Result<BatchSequence<'a>, RuntimeError> {
        if !table.is_whole() {
            return Err(RuntimeError::WrongGroups);
        }
        table.check(self.spec.page_size(), self.spec.page_count())?;
        match table.token_count() {
            _ if rows == 0 => Err(RuntimeError::EmptyInput),
            tokens if tokens < rows => Err(RuntimeError::TokensNotCounted { tokens, rows }),
            length => Ok(BatchSequence { rows, length, pages: table.pages() }),
        }
    }
}

/// The block tables of a decode step on the device: one row for each sequence.
///
/// A graph captured with it replays after any update with as many sequences, or fewer.
#[derive(Debug)]
pub struct PagedDecodeBatch(PagedPrefillBatch);

impl PagedDecodeBatch {
    /// Enqueues the upload of the tables, each of which counts its new token.
    pub fn update(&mut self, tables: &[&BlockTable]) -> Result<()> {
        self.0.update(&tables.iter().map(|&table| (1, table)).collect::<Vec<_>>())
    }
}

impl AsRef<Batch> for PagedPrefillBatch {
    fn as_ref(&self) -> &Batch {
        &self.batch
    }
}

impl AsRef<Batch> for PagedDecodeBatch {
    fn as_ref(&self) -> &Batch {
        &self.0.batch
    }
}

impl CudaBackend {
    /// Prepares a ragged batch of up to `max_batch` sequences, of up to `max_blocks` pages each.
    pub fn prepare_paged_prefill_batch(
        &self,
        spec: KvStorageSpec,
        max_blocks: usize,
        max_batch: usize,
    ) -> Result<PagedPrefillBatch> {
        let batch =
            Batch::new(self.pool(), self.stream(), spec.page_size(), max_batch, max_blocks, 0)?;
        Ok(PagedPrefillBatch { stream: self.stream().clone(), spec, batch })
    }

    /// Prepares a decode batch of up to `max_batch` sequences, of up to `max_blocks` pages each.
    pub fn prepare_paged_decode_batch(
        &self,
        spec: KvStorageSpec,
        max_blocks: usize,
        max_batch: usize,
    ) -> Result<PagedDecodeBatch> {
        self.prepare_paged_prefill_batch(spec, max_blocks, max_batch).map(PagedDecodeBatch)
    }
}

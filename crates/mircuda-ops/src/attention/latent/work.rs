use std::ops::Range;

use mircuda::{DeviceBuffer, bf16};

use super::LatentExpansion;
use crate::params;

/// The checked operands of a step's attention. The queries, the output and the scratch have room for all
/// of the batch's rows, lie apart, and are borrowed mutably.
pub(super) struct Work<'a> {
    pub queries: params::LatentQueries,
    pub expansion: &'a LatentExpansion,
    pub cache: params::Latents,
    pub batch: params::Batch,
    pub entries: &'a [params::Sequence],
    pub ends: *const u32,
    pub scale: f32,
    pub skipped: u32,
    pub output: *mut bf16,
    pub scratch: &'a DeviceBuffer<bf16>,
}

impl Work<'_> {
    /// The rows of these sequences, padding included.
    pub fn rows_of(&self, sequences: &Range<usize>) -> Range<u32> {
        let start =
            |index: usize| self.entries.get(index).map_or(self.batch.rows, |it| it.first_row);
        start(sequences.start)..start(sequences.end)
    }

    /// The batch, with only these sequences.
    pub fn batch_of(&self, sequences: &Range<usize>) -> params::Batch {
        let first = self.batch.sequences.wrapping_add(sequences.start);
        params::Batch { sequences: first, count: sequences.len() as u32, ..self.batch }
    }

    /// Where a row starts, in a buffer whose heads have `size`.
    pub fn row(&self, buffer: *mut bf16, row: u32, size: usize) -> *mut bf16 {
        buffer.wrapping_add(row as usize * self.expansion.shape.heads * size)
    }
}

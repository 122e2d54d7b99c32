use std::mem;

use mircuda::{DeviceBuffer, MemoryPool, Stream};
use mircuda_types::DeltaShape;

use crate::check::{self, Operand};
use crate::moment::Moment;
use crate::{Batch, Result, params};

/// Where one layer keeps its sequences' states. A page has a half in each of two buffers, as it has
/// for keys and values, so both kinds of layer can draw on one pool.
#[derive(Debug)]
pub struct StatePages {
    halves: [DeviceBuffer<u8>; 2],
    half_bytes: u32,
    page_count: u32,
    first_column: usize,
    written: Moment,
}

impl StatePages {
    /// Allocates `page_count` pages, each of which holds a whole state.
    pub fn allocate(
        pool: &MemoryPool,
        stream: &Stream,
        shape: DeltaShape,
        page_count: usize,
    ) -> Result<Self> {
        let half_bytes = shape.state_bytes().div_ceil(2).next_power_of_two();
        let half = || pool.allocate(stream, half_bytes.saturating_mul(page_count));
        Self::within([half()?, half()?], half_bytes)
    }

    /// Takes two buffers of the same length as rows of `half_bytes`, a multiple of 16. A state then
    /// takes [several pages](DeltaShape::state_pages).
    pub fn within(halves: [DeviceBuffer<u8>; 2], half_bytes: usize) -> Result<Self> {
        let name = "the size of half a page";
        check::require(half_bytes.is_multiple_of(16), name, half_bytes, "a multiple of 16")?;
        let half_bytes = check::count(name, half_bytes)?;
        let [even, odd] = halves.each_ref().map(|half| Operand("state pages", half));
        let page_count = even.is_aligned()?.rows(half_bytes)?;
        odd.is_aligned()?.has_shape(page_count, half_bytes)?.is_apart_from(&even)?;
        Ok(Self { halves, half_bytes, page_count, first_column: 0, written: Moment::default() })
    }

    /// Takes a sequence's pages from this [column](crate::BatchReach::columns) of a batch on.
    #[must_use]
    pub fn with_first_column(self, first_column: usize) -> Self {
        Self { first_column, ..self }
    }

    /// Records that a kernel which writes the states is about to be enqueued. Returns whether it may read them
    /// before it waits, which is so as for [keys and values](crate::KvPages): if the batch's upload followed the last one.
    pub(super) fn note_write(&mut self, batch: &Batch) -> bool {
        mem::replace(&mut self.written, Moment::now()) < batch.uploaded()
    }

    /// Checks that `batch` lists enough pages for states of that `shape`.
    pub(super) fn params(
        &mut self,
        stream: &Stream,
        shape: DeltaShape,
        batch: &Batch,
    ) -> Result<(params::States, params::Batch)> {
        let pages = shape.state_pages(self.half_bytes as usize);
        let batch = batch.state_lists(stream, self.first_column, pages)?;
        // Noting them as written would hold back the attention of layers that keep other pages of these buffers.
        let [even, odd] = &self.halves;
        let states = params::States {
            even: stream.early_pointer(even)?.cast_mut(),
            odd: stream.early_pointer(odd)?.cast_mut(),
            page_bytes: self.half_bytes,
            page_count: self.page_count,
            shift: self.half_bytes.ilog2(),
        };
        Ok((states, batch))
    }
}

use bytemuck::Pod;
use mircuda::{DeviceBuffer, MemoryPool, Stream};

use super::{Batch, Fp8Coding, KvElement, KvLayout};
use crate::check::{self, Operand};
use crate::moment::Moment;
use crate::{Result, params};

/// One layer's keys and values.
///
/// An exported page is its keys `[heads, page_size, key_size]`, and then its values likewise,
/// in the layout's format and the pages' [`coding`](Self::coding). Its buffer may have any element type.
#[derive(Debug)]
pub struct KvPages {
    layout: KvLayout,
    keys: DeviceBuffer<u8>,
    values: DeviceBuffer<u8>,
    /// The heads from one page to the next.
    page_heads: u32,
    column: usize,
    coding: Fp8Coding,
    written: Moment,
}

impl KvPages {
    /// Allocates all pages.
    pub fn allocate(pool: &MemoryPool, stream: &Stream, layout: KvLayout) -> Result<Self> {
        let [keys, values] = layout
            .half_page_bytes()
            .map(|bytes| pool.allocate(stream, bytes * layout.page_count as usize));
        Self::within(layout, [keys?, values?], layout.heads as usize)
    }

    /// Pages in the memory of `keys` and of `values`, each `page_heads` heads after the one before.
    /// Other layers may have the heads between them, or have the same memory for other pages.
    pub fn within(
        layout: KvLayout,
        [keys, values]: [DeviceBuffer<u8>; 2],
        page_heads: usize,
    ) -> Result<Self> {
        let (heads, pages) = (layout.heads as usize, layout.page_count as usize);
        check::at_most("the number of heads", heads, page_heads)?;
        let slots = page_heads.saturating_mul(pages * layout.page_size as usize);
        check::count("the KV pool's tokens times its heads", slots)?;
        for (half, page_bytes) in [Operand("keys", &keys), Operand("values", &values)]
            .iter()
            .zip(layout.half_page_bytes())
        {
            let needed = page_bytes / heads * (page_heads * (pages - 1) + heads);
            check::at_most("the number of bytes that the pages need", needed, half.1.len())?;
            half.is_aligned()?;
        }
        Operand("values", &values).is_apart_from(&Operand("keys", &keys))?;
        let (page_heads, coding, written) =
            (page_heads as u32, Fp8Coding::new(), Moment::default());
        Ok(Self { layout, keys, values, page_heads, column: 0, coding, written })
    }

    /// Takes its page numbers from this one of a batch's [columns](super::BatchReach::columns).
    #[must_use]
    pub fn with_column(self, column: usize) -> Self {
        Self { column, ..self }
    }

    /// Sets how FP8 pages hold their keys and values. Every operation on them follows it.
    pub fn with_coding(self, coding: Fp8Coding) -> Result<Self> {
        coding.check(self.layout)?;
        Ok(Self { coding, ..self })
    }

    /// Their geometry.
    pub fn layout(&self) -> KvLayout {
        self.layout
    }

    /// How they hold their keys and values, if they are FP8.
    pub fn coding(&self) -> Fp8Coding {
        self.coding
    }

    /// The keys and the values as plain words, page after page, for a [`PageCopier`](crate::PageCopier).
    /// Fails if other heads lie between its pages.
    pub fn pools(&mut self) -> Result<[DeviceBuffer<u32>; 2]> {
        let KvLayout { heads, page_count, .. } = self.layout;
        check::require(self.page_heads == heads, "the heads of a page", self.page_heads, heads)?;
        let [keys, values] = self.layout.half_page_bytes().map(|len| ..len * page_count as usize);
        Ok([self.keys.view(keys)?.cast()?, self.values.view(values)?.cast()?])
    }

    /// Enqueues a copy of page `from` over page `to`.
    pub fn copy_page(&mut self, stream: &Stream, from: u32, to: u32) -> Result<()> {
        let (source, target) = (self.page(from)?, self.page(to)?);
        if from == to { Ok(()) } else { copy_halves(stream, source, target) }
    }

    /// Enqueues a copy of `page` into `target`, of [`KvLayout::page_bytes`].
    pub fn export_page<T: Pod>(
        &self,
        stream: &Stream,
        page: u32,
        target: &mut DeviceBuffer<T>,
    ) -> Result<()> {
        copy_halves(stream, self.page(page)?, self.halves_of(Operand("target", target))?)
    }

    /// Enqueues a copy of an exported page over `page`.
    pub fn import_page<T: Pod>(
        &mut self,
        stream: &Stream,
        page: u32,
        source: &DeviceBuffer<T>,
    ) -> Result<()> {
        copy_halves(stream, self.halves_of(Operand("source", source))?, self.page(page)?)
    }

    fn page(&self, page: u32) -> Result<Halves> {
        check::at_most("the page", page as usize, self.layout.page_count as usize - 1)?;
        let [keys, values] = self.layout.half_page_bytes().map(|len| {
            let start = len / self.layout.heads as usize * self.page_heads as usize * page as usize;
            start..start + len
        });
        Ok([self.keys.view(keys)?, self.values.view(values)?])
    }

    fn halves_of<T: Pod>(&self, Operand(name, exported): Operand<T>) -> Result<Halves> {
        let (actual, expected) = (exported.bytes(), self.layout.page_bytes());
        let size = format_args!("a buffer of {actual} bytes");
        check::require(actual == expected, name, size, format_args!("one of {expected}"))?;
        let (bytes, [keys, _]) = (exported.cast()?, self.layout.half_page_bytes());
        Ok([bytes.view(..keys)?, bytes.view(keys..)?])
    }

    /// Records that a kernel which writes the pages is being enqueued.
    pub(super) fn note_write(&mut self) {
        self.written = Moment::now();
    }

    /// Whether the batch's upload followed the last kernel that wrote the pages. A kernel overlaps
    /// the one before it only with nothing between them on the stream. The upload, or the wait for
    /// one on another stream, comes between, so later kernels may read the pages before they wait.
    pub(super) fn is_settled_for(&self, batch: &Batch) -> bool {
        self.written < batch.uploaded()
    }

    /// Makes `heads` follow the pages' coding.
    pub(super) fn encode(&self, stream: &Stream, heads: params::Heads) -> Result<params::Heads> {
        if self.layout.element != KvElement::Fp8 {
            return Ok(heads);
        }
        self.coding.apply(stream, self.layout, heads)
    }

    /// Describes the pages, and the batch's lists of them for queries that see a `window`.
    ///
    /// Kernels write through these pointers only in operations that borrow the pages mutably.
    pub(super) fn params(
        &self,
        stream: &Stream,
        expected: KvLayout,
        batch: &Batch,
        window: Option<usize>,
    ) -> Result<(params::KvPages, params::Batch)> {
        let (layout, page_size) = (self.layout, batch.page_size());
        check::require(layout == expected, "the cache", layout, expected)?;
        let fits = page_size == layout.page_size as usize;
        check::require(fits, "the batch's page size", page_size, layout.page_size)?;
        let halves = [stream.early_pointer(&self.keys)?, stream.early_pointer(&self.values)?];
        let pages = layout.params(halves.map(<*const u8>::cast_mut), self.page_heads);
        Ok((pages, batch.lists(stream, window, self.column)?))
    }
}

/// A page's keys and its values.
type Halves = [DeviceBuffer<u8>; 2];

fn copy_halves(stream: &Stream, source: Halves, target: Halves) -> Result<()> {
    for (source, mut target) in source.iter().zip(target) {
        stream.copy(source, &mut target)?;
    }
    Ok(())
}

use bytemuck::Pod;
use mircuda::{DeviceBuffer, MemoryPool, Stream};

use super::moment::Moment;
use super::{Batch, KvLayout};
use crate::check::{self, Operand};
use crate::{Result, params};

/// One layer's keys and values.
///
/// An exported page is its keys `[heads, page_size, key_size]`, and then its values likewise,
/// in the layout's format. Its buffer may have any element type.
#[derive(Debug)]
pub struct KvPages {
    layout: KvLayout,
    keys: DeviceBuffer<u8>,
    values: DeviceBuffer<u8>,
    written: Moment,
}

impl KvPages {
    /// Allocates all pages.
    pub fn allocate(pool: &MemoryPool, stream: &Stream, layout: KvLayout) -> Result<Self> {
        let [keys, values] = layout
            .half_page_bytes()
            .map(|bytes| pool.allocate(stream, bytes * layout.page_count as usize));
        Ok(Self { layout, keys: keys?, values: values?, written: Moment::default() })
    }

    /// Their geometry.
    pub fn layout(&self) -> KvLayout {
        self.layout
    }

    /// The keys and the values as plain words, page after page, for a [`PageCopier`](crate::PageCopier).
    pub fn pools(&mut self) -> Result<[DeviceBuffer<u32>; 2]> {
        self.note_write();
        Ok([self.keys.cast()?, self.values.cast()?])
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
        let [keys, values] =
            self.layout.half_page_bytes().map(|len| page as usize * len..(page as usize + 1) * len);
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

    /// Kernels write through these pointers only in operations that borrow the pages mutably.
    pub(super) fn params(&self, stream: &Stream, expected: KvLayout) -> Result<params::KvPages> {
        let layout = self.layout;
        check::require(layout == expected, "the cache", layout, expected)?;
        Ok(params::KvPages {
            keys: stream.pointer(&self.keys)?.cast_mut(),
            values: stream.pointer(&self.values)?.cast_mut(),
            element_bytes: layout.element.bytes(),
            page_count: layout.page_count,
            page_shift: layout.page_size.ilog2(),
            heads: layout.heads,
            key_size: layout.key_size,
            value_size: layout.value_size,
        })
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

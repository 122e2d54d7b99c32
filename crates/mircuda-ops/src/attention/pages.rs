use std::fmt;
use std::ops::Range;

use mircuda::{DeviceBuffer, MemoryPool, Stream, bf16};

use crate::check::{self, Operand};
use crate::{Result, params};

pub(crate) const MAX_HEAD_SIZE: usize = 512;

/// The checked geometry of one layer's [`KvPages`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvLayout {
    pub(super) page_size: u32,
    pub(super) page_count: u32,
    pub(super) heads: u32,
    pub(super) key_size: u32,
    pub(super) value_size: u32,
}

impl KvLayout {
    /// `page_count` pages of `page_size` tokens, a power of two. The sizes of a head's key and
    /// value are multiples of 8, up to 512.
    pub fn new(
        page_size: usize,
        page_count: usize,
        heads: usize,
        key_size: usize,
        value_size: usize,
    ) -> Result<Self> {
        check::require(page_size.is_power_of_two(), "the page size", page_size, "a power of two")?;
        for size in [key_size, value_size] {
            let is_valid = (8..=MAX_HEAD_SIZE).contains(&size) && size.is_multiple_of(8);
            check::require(is_valid, "the head size", size, "a multiple of 8, up to 512")?;
        }
        let slots = page_size.saturating_mul(page_count).saturating_mul(heads);
        check::count("the KV pool's tokens times its heads", slots)?;
        check::count("the width of a row of heads", heads * key_size.max(value_size))?;
        let [page_size, page_count, heads, key_size, value_size] =
            [page_size, page_count, heads, key_size, value_size].map(|size| size as u32);
        Ok(Self { page_size, page_count, heads, key_size, value_size })
    }

    /// The elements of one page: its keys and its values.
    pub fn page_len(&self) -> usize {
        self.page_slots() * (self.key_size + self.value_size) as usize
    }

    fn page_slots(&self) -> usize {
        (self.page_size * self.heads) as usize
    }

    /// The head size of the kernels that serve it.
    pub(super) fn kernel_size(&self) -> u32 {
        self.key_size.max(self.value_size).next_power_of_two().max(64)
    }
}

impl fmt::Display for KvLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { page_size, page_count, heads, key_size, value_size } = self;
        write!(formatter, "{page_count} pages of {page_size} tokens")?;
        write!(formatter, " with {heads} heads of {key_size} + {value_size}")
    }
}

/// One layer's keys and values.
///
/// An exported page is its keys `[heads, page_size, key_size]`, and then its values likewise.
#[derive(Debug)]
pub struct KvPages {
    layout: KvLayout,
    keys: DeviceBuffer<bf16>,
    values: DeviceBuffer<bf16>,
}

impl KvPages {
    /// Allocates all pages.
    pub fn allocate(pool: &MemoryPool, stream: &Stream, layout: KvLayout) -> Result<Self> {
        let slots = layout.page_slots() * layout.page_count as usize;
        let keys = pool.allocate(stream, slots * layout.key_size as usize)?;
        Ok(Self {
            layout,
            keys,
            values: pool.allocate(stream, slots * layout.value_size as usize)?,
        })
    }

    /// Their geometry.
    pub fn layout(&self) -> KvLayout {
        self.layout
    }

    /// The keys and the values as plain words, page after page, for a [`PageCopy`](crate::PageCopy).
    pub fn pools(&mut self) -> Result<[DeviceBuffer<u32>; 2]> {
        Ok([self.keys.cast()?, self.values.cast()?])
    }

    /// Enqueues a copy of page `from` over page `to`.
    pub fn copy_page(&mut self, stream: &Stream, from: u32, to: u32) -> Result<()> {
        let (source, target) = (self.page(from)?, self.page(to)?);
        if from == to { Ok(()) } else { copy_halves(stream, source, target) }
    }

    /// Enqueues a copy of `page` into `target`, of [`KvLayout::page_len`] elements.
    pub fn export_page(
        &self,
        stream: &Stream,
        page: u32,
        target: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        copy_halves(stream, self.page(page)?, self.halves_of(Operand("target", target))?)
    }

    /// Enqueues a copy of an exported page over `page`.
    pub fn import_page(
        &mut self,
        stream: &Stream,
        page: u32,
        source: &DeviceBuffer<bf16>,
    ) -> Result<()> {
        copy_halves(stream, self.halves_of(Operand("source", source))?, self.page(page)?)
    }

    fn page(&self, page: u32) -> Result<Halves> {
        check::at_most("the page", page as usize, self.layout.page_count as usize - 1)?;
        let range = |size: u32| -> Range<usize> {
            let len = self.layout.page_slots() * size as usize;
            page as usize * len..(page as usize + 1) * len
        };
        let keys = self.keys.view(range(self.layout.key_size))?;
        Ok([keys, self.values.view(range(self.layout.value_size))?])
    }

    fn halves_of(&self, exported: Operand<bf16>) -> Result<Halves> {
        let KvLayout { page_size, heads, key_size, value_size, .. } = self.layout;
        let buffer = exported.has_shape(page_size * heads, key_size + value_size)?.1;
        let keys = self.layout.page_slots() * self.layout.key_size as usize;
        Ok([buffer.view(..keys)?, buffer.view(keys..)?])
    }

    /// Kernels write through these pointers only in operations that borrow the pages mutably.
    pub(super) fn params(&self, stream: &Stream, expected: KvLayout) -> Result<params::KvPages> {
        let layout = self.layout;
        check::require(layout == expected, "the cache", layout, expected)?;
        Ok(params::KvPages {
            keys: stream.pointer(&self.keys)?.cast_mut(),
            values: stream.pointer(&self.values)?.cast_mut(),
            page_count: layout.page_count,
            page_shift: layout.page_size.ilog2(),
            heads: layout.heads,
            key_size: layout.key_size,
            value_size: layout.value_size,
        })
    }
}

/// A page's keys and its values.
type Halves = [DeviceBuffer<bf16>; 2];

fn copy_halves(stream: &Stream, source: Halves, target: Halves) -> Result<()> {
    for (source, mut target) in source.iter().zip(target) {
        stream.copy(source, &mut target)?;
    }
    Ok(())
}

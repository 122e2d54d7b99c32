use std::fmt;

pub use mircuda_types::KvElement;

use crate::check::MAX_HEAD_SIZE;
use crate::{Result, check, params};

/// The checked geometry of one layer's [`KvPages`](super::KvPages).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvLayout {
    pub(super) page_size: u32,
    pub(super) page_count: u32,
    pub(super) heads: u32,
    pub(super) key_size: u32,
    pub(super) value_size: u32,
    pub(super) element: KvElement,
}

impl KvLayout {
    /// `page_count` pages of `page_size` tokens, a power of two. The sizes of a head's key and
    /// value are multiples of 8, up to 512. The format is BF16.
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
        Ok(Self { page_size, page_count, heads, key_size, value_size, element: KvElement::Bf16 })
    }

    /// The same pages with another element. FP8 needs head sizes that are multiples of 16.
    pub fn with_element(self, element: KvElement) -> Result<Self> {
        for size in [self.key_size, self.value_size] {
            let is_valid = (size * (element.bytes() as u32)).is_multiple_of(16);
            check::require(is_valid, "the head size", size, "a multiple of 16, for FP8")?;
        }
        Ok(Self { element, ..self })
    }

    /// The size of one page: its keys and its values.
    pub fn page_bytes(&self) -> usize {
        self.half_page_bytes().iter().sum()
    }

    /// The size of a page's keys, and of its values.
    pub(super) fn half_page_bytes(&self) -> [usize; 2] {
        let slots = (self.page_size * self.heads) as usize;
        [self.key_size, self.value_size]
            .map(|size| slots * (size * (self.element.bytes() as u32)) as usize)
    }

    /// Describes pages at these addresses, each `page_heads` heads after the one before.
    pub(super) fn params(&self, [keys, values]: [*mut u8; 2], page_heads: u32) -> params::KvPages {
        params::KvPages {
            keys,
            values,
            element_bytes: self.element.bytes() as u32,
            page_count: self.page_count,
            page_shift: self.page_size.ilog2(),
            heads: self.heads,
            page_heads,
            key_size: self.key_size,
            value_size: self.value_size,
        }
    }

    /// The kernel of `family` for its element and head size.
    pub(super) fn kernel_symbol(&self, family: &str) -> String {
        format!("{family}_{}_{}", self.element, self.kernel_size())
    }

    /// Whether its keys can be [spread](super::Fp8Coding::spreads_keys), if `turning_pairs` of each
    /// are rotated: they are FP8, have 64, 128, 256 or 512 elements and no fewer than their values,
    /// and turn in whole chunks of 8.
    pub fn can_spread_keys(&self, turning_pairs: usize) -> bool {
        self.element == KvElement::Fp8
            && self.key_size == self.kernel_size()
            && turning_pairs.is_multiple_of(8)
    }

    /// The head size of the kernels that serve it.
    pub(super) fn kernel_size(&self) -> u32 {
        self.key_size.max(self.value_size).next_power_of_two().max(64)
    }
}

impl fmt::Display for KvLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { page_size, page_count, heads, key_size, value_size, element } = self;
        write!(formatter, "{page_count} pages of {page_size} tokens")?;
        write!(formatter, " with {heads} heads of {key_size} + {value_size} in {element}")
    }
}

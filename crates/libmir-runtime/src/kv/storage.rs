pub use mircuda_types::KvElement;

use crate::error::{Error, Result, check_positive, check_setting};

/// The most tokens in a page.
pub const MAX_PAGE_SIZE: usize = 256;

/// The checked geometry of one layer's KV pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvStorageSpec {
    page_size: usize,
    page_count: usize,
    element: KvElement,
    kv_heads: usize,
    key_size: usize,
    value_size: usize,
    bytes: usize,
}

impl KvStorageSpec {
    /// Describes `page_count` pages of `page_size` tokens, a power of two up to [`MAX_PAGE_SIZE`].
    /// Refuses a count of zero and a size that overflows.
    pub fn new(
        page_size: usize,
        page_count: usize,
        element: KvElement,
        kv_heads: usize,
        key_size: usize,
        value_size: usize,
    ) -> Result<Self> {
        check_pages(page_size, page_count)?;
        check_positive("kv_heads", kv_heads)?;
        check_positive("key_size", key_size)?;
        check_positive("value_size", value_size)?;
        let factors = [kv_heads, page_size, page_count, element.bytes()];
        let bytes = key_size
            .checked_add(value_size)
            .and_then(|head| factors.into_iter().try_fold(head, usize::checked_mul))
            .ok_or(Error::StorageTooLarge { page_size, page_count })?;
        Ok(Self { page_size, page_count, element, kv_heads, key_size, value_size, bytes })
    }

    /// Tokens in a page.
    pub const fn page_size(&self) -> usize {
        self.page_size
    }

    /// Pages in the pool.
    pub const fn page_count(&self) -> usize {
        self.page_count
    }

    /// The number type of keys and values.
    pub const fn element(&self) -> KvElement {
        self.element
    }

    /// Key and value heads of a token.
    pub const fn kv_heads(&self) -> usize {
        self.kv_heads
    }

    /// Elements in one head's key.
    pub const fn key_size(&self) -> usize {
        self.key_size
    }

    /// Elements in one head's value.
    pub const fn value_size(&self) -> usize {
        self.value_size
    }

    /// The size of all pages, keys and values together.
    pub const fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Kernels split a position with a shift and a mask, and hold page numbers in 32 bits.
pub(crate) fn check_pages(page_size: usize, page_count: usize) -> Result<()> {
    let size_is_valid = page_size.is_power_of_two() && page_size <= MAX_PAGE_SIZE;
    check_setting("page_size", page_size, size_is_valid, "a power of two up to 256")?;
    let count_is_valid = page_count > 0 && u32::try_from(page_count).is_ok();
    check_setting("page_count", page_count, count_is_valid, "from 1 to 2^32 - 1")
}

//! The host's books of a paged KV cache.
//!
//! Each layer stores its keys and values in pages, as its [`KvStorageSpec`] says. A sequence's
//! [`BlockTable`] lists its pages, and addresses every layer. A [`PageAllocator`] hands them out.

mod allocator;
mod storage;
mod table;

pub use allocator::PageAllocator;
pub(crate) use storage::check_pages;
pub use storage::{KvElement, KvStorageSpec, MAX_PAGE_SIZE};
pub use table::BlockTable;

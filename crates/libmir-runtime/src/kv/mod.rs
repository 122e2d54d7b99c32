//! The host's books of a paged KV cache.
//!
//! Each layer stores its keys and values in pages, as its [`KvStorageSpec`] says. A sequence's
//! [`BlockTable`] lists its pages, and addresses every layer. A [`PageAllocator`] hands them out,
//! and a [`PrefixCache`] finds those that an earlier sequence filled.
//!
//! The [`Engine`](crate::Engine) is built from these parts. A scheduler of your own can be too:
//!
//! ```
//! use libmir_runtime::kv::{PageAllocator, PrefixCache};
//!
//! let (mut pages, mut cache) = (PageAllocator::new(4, 64)?, PrefixCache::new());
//! let prompt = [1, 2, 3, 4, 5, 6];
//! let (mut table, mut cursor) = cache.find(&mut pages, &prompt[..5], &[]);
//! let unseen = &prompt[table.token_count()..];
//! pages.grow(&mut table, unseen.len())?;
//! // Enqueue `unseen` with `table` here, and read the step.
//! cache.insert(&mut pages, &mut cursor, &table, &prompt, &[])?;
//! pages.release(&mut table)?;
//!
//! let (table, _) = cache.find(&mut pages, &[1, 2, 3, 4, 9], &[]);
//! assert_eq!(table.token_count(), 4);
//! # Ok::<(), libmir_runtime::Error>(())
//! ```

mod allocator;
mod prefix;
mod storage;
mod table;

pub use allocator::{PageAllocator, PageCopy};
pub use prefix::{Extra, PrefixCache, PrefixCursor};
pub(crate) use storage::check_pages;
pub use storage::{KvElement, KvStorageSpec, MAX_PAGE_SIZE};
pub use table::BlockTable;

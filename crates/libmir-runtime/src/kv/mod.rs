//! The host's books of a paged KV cache.
//!
//! Each layer stores its keys and values in pages, as its [`KvStorageSpec`] says, and a sequence's
//! [`BlockTable`] lists them. Layers that remember alike form one of a model's [`CacheGroups`].
//!
//! A [`CacheManager`] hands out what each group needs, and finds what an earlier sequence computed.
//! The [`Engine`](crate::Engine) is built on it. A scheduler of your own can be too:
//!
//! ```
//! use libmir_runtime::kv::{CacheGroups, CacheManager, Content, Retention};
//!
//! // A session's `limits().cache_manager()` knows its groups.
//! let mut cache = CacheManager::new(4, 64, CacheGroups::new().with(Retention::Window(3), 5)?)?;
//! let prompt = [1, 2, 3, 4, 5, 6];
//! let (mut lease, _copies) = cache.find(Content::new(&prompt[..5], &[]))?;
//! let unseen = &prompt[lease.token_count()..];
//! cache.grow(&mut lease, unseen.len())?;
//! // Enqueue the copies and `unseen` with `lease.table()` here, and read the step.
//! cache.commit(&mut lease, Content::new(&prompt, &[]))?;
//! cache.release(&mut lease)?;
//!
//! let (lease, _) = cache.find(Content::new(&[1, 2, 3, 4, 9], &[]))?;
//! assert_eq!(lease.token_count(), 4);
//! # Ok::<(), libmir_runtime::Error>(())
//! ```
//!
//! It is made of a [`PageAllocator`] and a [`PrefixCache`]. By themselves those deal in whole pages, in
//! which every layer keeps all its tokens.

mod allocator;
mod companions;
mod groups;
mod lease;
mod manager;
mod prefix;
mod storage;
mod table;

pub use allocator::{PageAllocator, PageCopy};
pub use groups::{CacheGroup, CacheGroups, MAX_GROUPS, Retention};
pub use lease::{Content, Lease};
pub use manager::CacheManager;
pub use prefix::{Extra, PrefixCache, PrefixCursor};
pub(crate) use storage::check_pages;
pub use storage::{KvElement, KvStorageSpec, MAX_PAGE_SIZE};
pub use table::BlockTable;

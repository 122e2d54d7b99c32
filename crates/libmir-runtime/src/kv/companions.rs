//! What the prefix cache holds of the groups after the first.

use rustc_hash::FxHashMap;

use super::allocator::{Cached, PageAllocator};
use super::groups::{CacheGroups, Retention};
use crate::error::Result;

/// The blocks of other groups that go with each cached page of the first: those of the same tokens,
/// or the state after them. It holds no references, so any of them may have been handed out since.
#[derive(Debug, Default)]
pub(super) struct Companions {
    /// By block and group. A block that is cached anew replaces its entries, which bounds their number.
    entries: FxHashMap<(u32, usize), (Cached, Vec<Cached>)>,
}

impl Companions {
    /// The blocks that `group` has beside `page`, if all of them are still cached.
    pub fn get(&self, pool: &PageAllocator, page: Cached, group: usize) -> Option<Vec<u32>> {
        Some(self.intact(pool, page, group)?.iter().map(|cached| cached.page).collect())
    }

    /// Lists `blocks` beside `page`, unless it has intact ones.
    pub fn attach(
        &mut self,
        pool: &mut PageAllocator,
        page: Cached,
        group: usize,
        blocks: &[u32],
    ) -> Result<()> {
        if pool.holds(page) && self.intact(pool, page, group).is_none() {
            let blocks = blocks.iter().map(|&block| pool.cache(block)).collect::<Result<_>>()?;
            self.entries.insert((page.page, group), (page, blocks));
        }
        Ok(())
    }

    /// For each of a prefix's `pages`, whether every group can go on after it.
    pub fn resumable(
        &self,
        pool: &PageAllocator,
        groups: &CacheGroups,
        pages: &[Cached],
    ) -> Vec<bool> {
        let (mut resumable, size) = (vec![true; pages.len()], pool.page_size());
        for (index, group) in groups.iter().enumerate().skip(1) {
            let mut intact_from = 0;
            for (end, (&page, can)) in (1..).zip(pages.iter().zip(&mut resumable)) {
                if self.intact(pool, page, index).is_none() {
                    intact_from = end;
                }
                *can &= match group.retention {
                    Retention::State => intact_from < end,
                    retention => intact_from <= retention.first_page(end * size, size),
                };
            }
        }
        resumable
    }

    fn intact(&self, pool: &PageAllocator, page: Cached, group: usize) -> Option<&[Cached]> {
        let (owner, blocks) = self.entries.get(&(page.page, group))?;
        (*owner == page && blocks.iter().all(|&block| pool.holds(block))).then_some(blocks)
    }
}

//! Where in the pool a table's tokens lie.

use std::borrow::Cow;

use super::limits::Limits;
use crate::error::{Error, Result};
use crate::kv::{BlockTable, CacheGroup, CacheManager, PageCopy};

impl Limits {
    /// The books of this pool, with all of it free.
    pub fn cache_manager(&self) -> Result<CacheManager> {
        CacheManager::new(self.page_size, self.page_count, self.groups)
    }

    /// The blocks of the KV pool.
    pub fn block_count(&self) -> usize {
        self.page_count * self.groups.page_blocks()
    }

    /// The fewest pages in which the engine can run a sequence of `tokens` alone, if it must run
    /// `rows` of them in one step.
    pub fn pages_for(&self, tokens: usize, rows: usize) -> usize {
        self.groups.peak_blocks(tokens, rows, self.page_size).div_ceil(self.groups.page_blocks())
    }

    /// The longest sequence that the context and the pool hold, if `rows` of it must run in one step.
    pub fn longest_sequence(&self, rows: usize) -> usize {
        let (mut fitting, mut beyond) = (0, self.max_context.saturating_add(1));
        while beyond - fitting > 1 {
            let tokens = fitting.midpoint(beyond);
            *if self.pages_for(tokens, rows) <= self.page_count {
                &mut fitting
            } else {
                &mut beyond
            } = tokens;
        }
        fitting
    }

    /// The block that one column of a group has of a whole page. Each column's are consecutive.
    pub fn block_of_page(&self, page: u32, group: usize, column: usize) -> u32 {
        ((self.groups.columns_before(group) + column) * self.page_count) as u32 + page
    }

    /// The copies of blocks that make up one of a whole page.
    pub fn page_copies(
        &self,
        from: u32,
        to: u32,
    ) -> Result<impl Iterator<Item = PageCopy> + use<>> {
        self.check_page(from)?;
        self.check_page(to)?;
        let starts = (0..self.block_count() as u32).step_by(self.page_count);
        Ok(starts.map(move |start| PageCopy { from: start + from, to: start + to }))
    }

    /// The blocks of `group` in a checked table, column by column within a page. They start at the
    /// [first page](crate::kv::Retention::first_page) that the row at `position` reads.
    pub fn blocks<'a>(
        &self,
        table: &'a BlockTable,
        group: usize,
        position: usize,
    ) -> Cow<'a, [u32]> {
        let CacheGroup { retention, width } = self.groups[group];
        let first = retention.first_page(position, self.page_size);
        if group == 0 || !table.is_whole() {
            return table.blocks_from(group, first).into();
        }
        let pages = &table.pages()[first..table.token_count().div_ceil(self.page_size)];
        let columns = |&page| (0..width).map(move |column| self.block_of_page(page, group, column));
        pages.iter().flat_map(columns).collect()
    }

    /// Checks that a table lies in the pool, and has all that its rows from `position` on need.
    pub fn check_table(&self, table: &BlockTable, position: usize) -> Result<()> {
        if table.is_whole() && !self.groups.has_state() {
            return table.check(self.page_size, self.page_count);
        }
        table.check_groups(&self.groups, position, self.page_size)?;
        table.check(self.page_size, self.block_count())
    }

    /// Checks that the pool has this page.
    pub fn check_page(&self, page: u32) -> Result<()> {
        check_number(page, self.page_count)
    }

    /// Checks that the pool has this block.
    pub fn check_block(&self, block: u32) -> Result<()> {
        check_number(block, self.block_count())
    }
}

fn check_number(page: u32, page_count: usize) -> Result<()> {
    if page as usize >= page_count {
        return Err(Error::PageOutOfRange { page, page_count });
    }
    Ok(())
}

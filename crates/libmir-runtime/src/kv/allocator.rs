use super::{BlockTable, check_pages};
use crate::error::{Error, Result};

/// Hands out the page numbers of one KV pool.
#[derive(Clone, Debug)]
pub struct PageAllocator {
    page_size: usize,
    /// A stack: the page freed last is used next, while it may still be in the device's cache.
    free: Vec<u32>,
    allocated: Vec<bool>,
}

impl PageAllocator {
    /// An allocator of `page_count` free pages of `page_size` tokens.
    pub fn new(page_size: usize, page_count: usize) -> Result<Self> {
        check_pages(page_size, page_count)?;
        let free = (0..page_count as u32).rev().collect();
        Ok(Self { page_size, free, allocated: vec![false; page_count] })
    }

    /// Tokens in a page.
    pub fn page_size(&self) -> usize {
        self.page_size
    }

    /// Pages that are not handed out.
    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// Takes one page.
    pub fn allocate(&mut self) -> Result<u32> {
        let page = self.free.pop().ok_or(Error::OutOfPages { needed: 1, free: 0 })?;
        self.allocated[page as usize] = true;
        Ok(page)
    }

    /// Gives one page back. Refuses a page that is already free.
    pub fn free(&mut self, page: u32) -> Result<()> {
        let allocated = self.allocated.get_mut(page as usize).filter(|allocated| **allocated);
        *allocated.ok_or(Error::PageNotAllocated { page })? = false;
        self.free.push(page);
        Ok(())
    }

    /// Checks that `table` can grow by `tokens`, and returns the pages that it would take.
    pub fn pages_to_grow(&self, table: &BlockTable, tokens: usize) -> Result<usize> {
        let total = table.token_count().saturating_add(tokens).div_ceil(self.page_size);
        let (needed, free) = (total.saturating_sub(table.pages().len()), self.free.len());
        if needed > free {
            return Err(Error::OutOfPages { needed, free });
        }
        Ok(needed)
    }

    /// Adds `tokens` to the table's count, with the pages that they need. An error changes nothing.
    pub fn grow(&mut self, table: &mut BlockTable, tokens: usize) -> Result<()> {
        for _ in 0..self.pages_to_grow(table, tokens)? {
            table.push_page(self.allocate()?);
        }
        table.set_token_count(table.token_count() + tokens);
        Ok(())
    }

    /// Keeps at most `token_count` tokens of the table, and frees the pages that they do not need.
    pub fn truncate(&mut self, table: &mut BlockTable, token_count: usize) -> Result<()> {
        let unused = table.truncate(token_count, self.page_size)?;
        unused.into_iter().rev().try_for_each(|page| self.free(page))
    }

    /// Empties the table, and frees all its pages.
    pub fn release(&mut self, table: &mut BlockTable) -> Result<()> {
        self.truncate(table, 0)
    }
}

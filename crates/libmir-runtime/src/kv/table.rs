use crate::error::{Error, Result, check_positive};

/// One sequence's pages, in order, and its token count.
///
/// In a step the count includes that step's new tokens. A table may hold more pages than its
/// tokens fill.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockTable {
    pages: Vec<u32>,
    token_count: usize,
    /// Kept up to date, so that checking a step does not read every page number.
    highest_page: Option<u32>,
}

impl BlockTable {
    /// A table with no pages and no tokens.
    pub fn new() -> Self {
        Self::default()
    }

    /// A table of `token_count` tokens, stored in `pages`.
    pub fn from_pages(pages: Vec<u32>, token_count: usize) -> Self {
        Self { highest_page: pages.iter().copied().max(), pages, token_count }
    }

    /// The pages, first tokens first.
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// The sequence's length.
    pub fn token_count(&self) -> usize {
        self.token_count
    }

    /// Appends a page.
    pub fn push_page(&mut self, page: u32) {
        self.pages.push(page);
        self.highest_page = self.highest_page.max(Some(page));
    }

    /// Sets the sequence's length, and leaves its pages as they are.
    pub fn set_token_count(&mut self, token_count: usize) {
        self.token_count = token_count;
    }

    /// Keeps at most `token_count` tokens, and returns the pages that are no longer needed.
    pub fn truncate(&mut self, token_count: usize, page_size: usize) -> Result<Vec<u32>> {
        check_positive("page_size", page_size)?;
        self.token_count = self.token_count.min(token_count);
        let kept = self.token_count.div_ceil(page_size).min(self.pages.len());
        self.highest_page = self.pages[..kept].iter().copied().max();
        Ok(self.pages.split_off(kept))
    }

    /// Checks that the pages hold all the tokens, and lie in a pool of `page_count` pages.
    pub fn check(&self, page_size: usize, page_count: usize) -> Result<()> {
        check_positive("page_size", page_size)?;
        let (tokens, pages) = (self.token_count, self.pages.len());
        if pages.saturating_mul(page_size) < tokens {
            return Err(Error::TableTooShort { tokens, needed: tokens.div_ceil(page_size), pages });
        }
        match self.highest_page.filter(|&page| page as usize >= page_count) {
            Some(page) => Err(Error::PageOutOfRange { page, page_count }),
            None => Ok(()),
        }
    }
}

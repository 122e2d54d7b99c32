use std::ops::Range;

use super::allocator::Cached;
use super::groups::{CacheGroups, Retention};
use super::prefix::{Extra, PrefixCursor};
use super::table::{BlockTable, Run};

/// A sequence as the prefix cache sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Content<'a> {
    /// Its tokens.
    pub tokens: &'a [u32],
    /// What else its keys and values depend on.
    pub extras: &'a [Extra],
}

impl<'a> Content<'a> {
    /// Gathers the two.
    pub fn new(tokens: &'a [u32], extras: &'a [Extra]) -> Self {
        Self { tokens, extras }
    }

    /// Whether a step may end after this many tokens.
    pub(super) fn can_cut(&self, tokens: usize) -> bool {
        !self.extras.iter().any(|extra| extra.straddles(tokens))
    }
}

/// The blocks that a [`CacheManager`](super::CacheManager) has given one sequence. The default has none.
///
/// They stay taken until the lease is [released](super::CacheManager::release).
#[derive(Debug, Default)]
pub struct Lease {
    pub(super) table: BlockTable,
    pub(super) cursor: PrefixCursor,
    pub(super) marks: Vec<Mark>,
    /// The tokens that cannot be taken back.
    pub(super) committed: usize,
    /// Blocks that it has traded for equal ones, and that a step in flight may still read.
    pub(super) traded: Vec<u32>,
}

/// A place from which a later prompt is likely to go on.
#[derive(Debug)]
pub(super) struct Mark {
    /// The pages before it.
    pub pages: usize,
    /// The last of those, as the cache lists it.
    pub listed: Option<Cached>,
    /// For each group of states, the blocks that they were copied to. Empty once those are cached.
    pub snapshot: Vec<(usize, Vec<u32>)>,
}

impl Lease {
    pub(super) fn empty(groups: &CacheGroups) -> Self {
        let runs = groups[1..].iter().map(|&group| Run::new(group)).collect();
        Self { table: BlockTable::with_runs(runs), ..Self::default() }
    }

    /// The table that steps take.
    pub fn table(&self) -> &BlockTable {
        &self.table
    }

    /// The tokens that it has grown to.
    pub fn token_count(&self) -> usize {
        self.table.token_count()
    }

    /// The tokens that it found in the prefix cache, or has added to it.
    pub fn cached_tokens(&self) -> usize {
        self.cursor.token_count()
    }

    pub(super) fn mark(&mut self, pages: usize) {
        if pages > 0 && self.marks.iter().all(|mark| mark.pages != pages) {
            self.marks.push(Mark { pages, listed: None, snapshot: Vec::new() });
        }
    }
}

impl Mark {
    /// The pages that a sequence needs of a group, to go on from here.
    pub fn window(&self, retention: Retention, page_size: usize) -> Range<usize> {
        retention.first_page(self.pages * page_size, page_size)..self.pages
    }
}

//! Hands out the blocks of all groups.

mod caching;
mod sharing;

use super::allocator::PageAllocator;
use super::companions::Companions;
use super::groups::{CacheGroups, Retention};
use super::lease::Lease;
use super::prefix::PrefixCache;
use super::table::BlockTable;
use crate::error::{Error, Result, check_setting};

/// The books of one KV pool, whose [groups](CacheGroups) a scheduler then need not know.
///
/// A sequence starts with a [`Lease`] from [`find`](Self::find) or [`fork`](Self::fork). For each step,
/// [`grow`](Self::grow) it, enqueue its table, and once the step is read, [`commit`](Self::commit) its
/// tokens. [`release`](Self::release) it after its last step is read.
#[derive(Debug)]
pub struct CacheManager {
    groups: CacheGroups,
    /// Each of its pages is a block. Each column prefers a region of its own, which keeps what one layer
    /// reads within few pages of the device's address translation.
    pool: PageAllocator,
    prefixes: Option<PrefixCache>,
    companions: Companions,
}

impl CacheManager {
    /// The books of `page_count` whole pages, with a prefix cache.
    pub fn new(page_size: usize, page_count: usize, groups: CacheGroups) -> Result<Self> {
        let pool = PageAllocator::with_regions(page_size, page_count, groups.page_blocks())?;
        let prefixes = Some(PrefixCache::new());
        Ok(Self { groups, pool, prefixes, companions: Companions::default() })
    }

    /// Sets whether sequences find the blocks of earlier ones.
    #[must_use]
    pub fn with_prefix_cache(self, is_on: bool) -> Self {
        Self { prefixes: is_on.then(PrefixCache::new), ..self }
    }

    /// Whether sequences find the blocks of earlier ones.
    pub fn has_prefix_cache(&self) -> bool {
        self.prefixes.is_some()
    }

    /// Blocks that can be handed out, the [cached](Self::cached_blocks) ones included.
    pub fn free_blocks(&self) -> usize {
        self.pool.free_pages()
    }

    /// Free blocks that still hold part of a cached prefix.
    pub fn cached_blocks(&self) -> usize {
        self.pool.cached_pages()
    }

    /// The blocks of one sequence's states.
    pub fn state_blocks(&self) -> usize {
        let states = self.groups.iter().filter(|group| group.retention == Retention::State);
        states.map(|group| group.width).sum()
    }

    /// A lease with no tokens.
    pub fn start(&self) -> Lease {
        Lease::empty(&self.groups)
    }

    /// The blocks that `lease` lacks for `tokens` more.
    pub fn blocks_to_grow(&self, lease: &Lease, tokens: usize) -> usize {
        let (table, size) = (&lease.table, self.pool.page_size());
        let length = table.token_count().saturating_add(tokens);
        let others = table.runs.iter().map(|run| run.missing(length, size));
        others
            .fold(length.div_ceil(size).saturating_sub(table.pages().len()), usize::saturating_add)
    }

    /// The most of `tokens` by which `lease` can grow, taking no more than `blocks`.
    pub fn fitting_tokens(&self, lease: &Lease, tokens: usize, blocks: usize) -> usize {
        let (count, size) = (lease.token_count(), self.pool.page_size());
        let page_ends = (count.div_ceil(size)..(count + tokens).div_ceil(size)).rev();
        let mut candidates = [tokens].into_iter().chain(page_ends.map(|end| end * size - count));
        candidates.find(|&tokens| self.blocks_to_grow(lease, tokens) <= blocks).unwrap_or(0)
    }

    /// Takes now the blocks in which the first group will keep `tokens` more, so that a prompt
    /// cannot lose them to others halfway. An error changes nothing.
    pub fn reserve(&mut self, lease: &mut Lease, tokens: usize) -> Result<()> {
        self.pool.reserve(&mut lease.table, tokens)
    }

    /// Adds `tokens` to the lease's count, with the blocks that they need. An error changes nothing.
    pub fn grow(&mut self, lease: &mut Lease, tokens: usize) -> Result<()> {
        let needed = self.blocks_to_grow(lease, tokens);
        self.check_free(needed)?;
        if lease.table.runs.len() + 1 != self.groups.len() {
            return Err(Error::WrongGroups);
        }
        self.pool.grow(&mut lease.table, tokens)?;
        let (length, size) = (lease.token_count(), self.pool.page_size());
        for (run, group) in lease.table.runs.iter_mut().zip(1..).filter(|_| needed > 0) {
            let columns = self.groups.columns_before(group)..;
            for column in columns.take(run.group.width).cycle().take(run.missing(length, size)) {
                run.push(self.pool.allocate_near(column)?);
            }
        }
        Ok(())
    }

    /// Takes back all but the first `token_count` tokens, and frees the blocks that they do not need.
    ///
    /// Refuses to take back tokens that were [committed](Self::commit) or found. A state goes back
    /// only over a step's rejected [drafts](crate::backend::SequenceStep::drafts), which never enter it.
    pub fn take_back(&mut self, lease: &mut Lease, token_count: usize) -> Result<()> {
        let is_open = token_count >= lease.committed;
        check_setting("the number of tokens kept", token_count, is_open, "all that are committed")?;
        let size = self.pool.page_size();
        let token_count = token_count.min(lease.token_count());
        for run in &mut lease.table.runs {
            let unused = run.split_off(run.group.retention.page_end(token_count, size));
            unused.into_iter().rev().try_for_each(|block| self.pool.free(block))?;
        }
        if token_count == lease.committed {
            self.free_traded(lease)?;
        }
        self.pool.truncate(&mut lease.table, token_count)
    }

    /// Frees all its blocks, and leaves it as [`start`](Self::start) gives one.
    pub fn release(&mut self, lease: &mut Lease) -> Result<()> {
        self.free_traded(lease)?;
        let Lease { mut table, marks, .. } = std::mem::replace(lease, self.start());
        let snapshots = marks.into_iter().flat_map(|mark| mark.snapshot).flat_map(|copy| copy.1);
        let others = table.runs.drain(..).flat_map(|mut run| run.split_off(0).into_iter().rev());
        // The first group's go last, and so stay cached longest: every hit needs them.
        snapshots.chain(others).try_for_each(|block| self.pool.free(block))?;
        self.pool.release(&mut table)
    }

    /// A lease with new blocks in the place of all that `table` lists, which may belong to another pool
    /// of the same groups. Copy each of the one's [blocks](super::BlockTable::blocks) to the other's
    /// to move a sequence.
    pub fn adopt(&mut self, table: &BlockTable) -> Result<Lease> {
        table.check_groups(&self.groups, table.token_count(), self.pool.page_size())?;
        self.check_free(table.blocks().count())?;
        let table = table.try_map(|_| self.pool.allocate())?;
        Ok(Lease { committed: table.token_count(), table, ..Lease::default() })
    }

    fn check_free(&self, needed: usize) -> Result<()> {
        let (free, page) = (self.free_blocks(), self.groups.page_blocks());
        if needed > free {
            return Err(Error::OutOfPages { needed: needed.div_ceil(page), free: free / page });
        }
        Ok(())
    }
}

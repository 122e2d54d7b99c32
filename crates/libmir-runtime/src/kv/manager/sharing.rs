//! Starts a sequence from the blocks of another.

use super::CacheManager;
use crate::error::{Result, check_setting};
use crate::kv::allocator::{Cached, PageCopy};
use crate::kv::groups::Retention;
use crate::kv::lease::{Content, Lease};
use crate::kv::prefix::PrefixCursor;

impl CacheManager {
    /// A lease of the longest cached start of `content` from which every group can go on, and the
    /// copies that must run before its first step.
    ///
    /// Leave out the last token of a prompt: it has to run, to give logits.
    pub fn find(&mut self, content: Content) -> Result<(Lease, Vec<PageCopy>)> {
        let (mut lease, size) = (self.start(), self.pool.page_size());
        let Some(prefixes) = &self.prefixes else { return Ok((lease, Vec::new())) };
        let mut pages = prefixes.longest(&self.pool, content.tokens, content.extras);
        let shared = pages.len();
        let resumable = self.companions.resumable(&self.pool, &self.groups, &pages);
        let is_hit = |&end: &usize| resumable[end - 1] && content.can_cut(end * size);
        pages.truncate((1..=pages.len()).rfind(is_hit).unwrap_or(0));
        // Prompts part ways here, so the next one may too. One more page is not worth a snapshot.
        if !self.groups.has_state() || shared > pages.len() + 1 {
            lease.mark(shared);
        }
        let Some(&last) = pages.last() else { return Ok((lease, Vec::new())) };
        lease.mark(pages.len());
        self.share_cached(&mut lease, &pages);
        if self.state_blocks() > self.free_blocks() {
            self.release(&mut lease)?;
            return Ok((lease, Vec::new()));
        }
        lease.cursor = PrefixCursor::after(last, pages.len() * size);
        let copies = self.unshare(&mut lease)?;
        Ok((lease, copies))
    }

    /// Whether `source` still has all that a [`fork`](Self::fork) of its first `token_count` tokens needs.
    pub fn can_fork(&self, source: &Lease, token_count: usize) -> bool {
        let size = self.pool.page_size();
        token_count <= source.token_count()
            && source.table.runs.iter().all(|run| match run.group.retention {
                Retention::State => token_count == source.token_count(),
                retention => run.first <= retention.first_page(token_count / size * size, size),
            })
    }

    /// A second lease of the first `token_count` tokens of `source`, and the copies that must run
    /// before its first step. An error changes nothing.
    ///
    /// Full pages are shared, since nobody writes them again. A partial one and a state are copied.
    pub fn fork(&mut self, source: &Lease, token_count: usize) -> Result<(Lease, Vec<PageCopy>)> {
        let is_held = self.can_fork(source, token_count);
        check_setting(
            "a fork's token count",
            token_count,
            is_held,
            "one that its source can resume",
        )?;
        let size = self.pool.page_size();
        let partial = if token_count.is_multiple_of(size) { 0 } else { self.groups.page_blocks() };
        self.check_free(partial + self.state_blocks())?;

        let mut lease = self.start();
        lease.table = source.table.resumed_at(token_count, size);
        lease.committed = token_count;
        lease.table.blocks().for_each(|block| self.pool.share(block));
        let copies = self.unshare(&mut lease)?;
        Ok((lease, copies))
    }

    /// Gives an empty lease a reference to each block that it needs to go on after `pages`.
    fn share_cached(&mut self, lease: &mut Lease, pages: &[Cached]) {
        let (table, size) = (&mut lease.table, self.pool.page_size());
        lease.committed = pages.len() * size;
        table.set_token_count(lease.committed);
        pages.iter().for_each(|cached| table.push_page(cached.page));
        for (run, group) in table.runs.iter_mut().zip(1..) {
            let retention = run.group.retention;
            run.first = retention.first_page(lease.committed, size);
            let first = if retention == Retention::State { pages.len() - 1 } else { run.first };
            let blocks = pages[first..]
                .iter()
                .filter_map(|&page| self.companions.get(&self.pool, page, group));
            blocks.flatten().for_each(|block| run.push(block));
        }
        table.blocks().for_each(|block| self.pool.share(block));
    }

    /// Replaces the blocks that the next step writes with copies. Those must be free.
    fn unshare(&mut self, lease: &mut Lease) -> Result<Vec<PageCopy>> {
        let mut copies = Vec::new();
        lease.table.replace_open(self.pool.page_size(), |from| {
            copies.push(PageCopy { from, to: self.pool.allocate()? });
            Ok(copies[copies.len() - 1].to)
        })?;
        // A source may be handed out at once, since all that writes it comes after its copy.
        copies.iter().try_for_each(|copy| self.pool.free(copy.from))?;
        Ok(copies)
    }
}

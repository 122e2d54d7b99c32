//! Caches what steps have computed, and gives back what lies behind a window.

use super::CacheManager;
use crate::error::{Result, check_setting};
use crate::kv::allocator::{PageAllocator, PageCopy};
use crate::kv::groups::Retention;
use crate::kv::lease::{Content, Lease};

impl CacheManager {
    /// Notes that a later prompt is likely to share the first `tokens` of `content`, and no more.
    ///
    /// The window before that place is then cached as long as anything else, and states are
    /// [copied](Self::snapshot) there. The last place that a lease reaches needs no mark for its window.
    pub fn mark(&self, lease: &mut Lease, content: Content, tokens: usize) {
        let size = self.pool.page_size();
        if self.has_prefix_cache() && self.groups.len() > 1 {
            lease.mark((0..=tokens / size).rfind(|end| content.can_cut(end * size)).unwrap_or(0));
        }
    }

    /// How many more tokens a step may take before it must end, for a [`snapshot`](Self::snapshot).
    pub fn tokens_to_snapshot(&self, lease: &Lease) -> Option<usize> {
        let marks = lease.marks.iter().filter(|_| self.groups.has_state());
        let ahead = marks.map(|mark| mark.pages * self.pool.page_size());
        ahead.filter_map(|end| end.checked_sub(lease.token_count())).filter(|&left| left > 0).min()
    }

    /// If the lease's last step ended at a mark, after `tokens`, and blocks are free: the copies that
    /// save its states. They must run before its next step, whose commit caches them.
    pub fn snapshot(&mut self, lease: &mut Lease, tokens: usize) -> Result<Vec<PageCopy>> {
        let (size, blocks) = (self.pool.page_size(), self.state_blocks());
        let is_found = |pages| pages * size <= lease.cursor.token_count();
        let mark = lease.marks.iter_mut().find(|mark| mark.pages * size == tokens);
        let Some(mark) = mark.filter(|mark| mark.listed.is_some() || !is_found(mark.pages)) else {
            return Ok(Vec::new());
        };
        let mut copies = Vec::new();
        if blocks > self.free_blocks() || !mark.snapshot.is_empty() {
            return Ok(copies);
        }
        for (run, group) in lease.table.runs.iter().zip(1..) {
            if run.group.retention == Retention::State {
                let saved = run.page(0).iter().map(|_| self.pool.allocate());
                let saved = saved.collect::<Result<Vec<_>>>()?;
                copies.extend(
                    run.page(0).iter().zip(&saved).map(|(&from, &to)| PageCopy { from, to }),
                );
                mark.snapshot.push((group, saved));
            }
        }
        Ok(copies)
    }

    /// Says that the lease's first tokens, those of `content`, are final: their step has been read,
    /// and gave valid logits. Their full pages enter the prefix cache, and windows move on.
    pub fn commit(&mut self, lease: &mut Lease, content: Content) -> Result<()> {
        let (tokens, size) = (content.tokens.len(), self.pool.page_size());
        let has_run = tokens <= lease.token_count();
        check_setting("the number of committed tokens", tokens, has_run, "at most the lease's")?;
        lease.committed = lease.committed.max(tokens);
        self.free_traded(lease)?;
        while self.has_prefix_cache() && lease.cursor.token_count() + size <= tokens {
            self.cache_page(lease, content)?;
        }
        if tokens == lease.token_count() {
            self.free_traded(lease)?;
        }
        if self.groups.len() > 1 {
            self.cache_snapshots(lease, tokens)?;
            // A hit ends with a page, so the window stays before the last full one.
            self.slide(lease, tokens / size * size)?;
        }
        Ok(())
    }

    pub(super) fn free_traded(&mut self, lease: &mut Lease) -> Result<()> {
        lease.traded.drain(..).try_for_each(|block| self.pool.free(block))
    }

    /// Where the cache already has an equal block, the lease takes that one. Its later pages are found
    /// only through it, so it must stay as long.
    fn cache_page(&mut self, lease: &mut Lease, Content { tokens, extras }: Content) -> Result<()> {
        let Self { pool, prefixes: Some(prefixes), companions, .. } = self else { return Ok(()) };
        let Lease { table, cursor, marks, traded, .. } = lease;
        let index = cursor.token_count() / pool.page_size();
        let listed = prefixes.insert_next(pool, cursor, table.pages()[index], tokens, extras)?;
        let mut trade = |pool: &mut PageAllocator, own: &mut u32, equal: u32| {
            if *own != equal {
                pool.share(equal);
                traded.push(std::mem::replace(own, equal));
            }
        };
        table.replace_page(index, |own| trade(pool, own, listed.page));
        for (run, group) in table.runs.iter_mut().zip(1..) {
            if run.group.retention != Retention::State && index >= run.first {
                companions.attach(pool, listed, group, run.page(index))?;
                let cached = companions.get(pool, listed, group).unwrap_or_default();
                for (own, equal) in run.page_mut(index).iter_mut().zip(cached) {
                    trade(pool, own, equal);
                }
            }
        }
        if let Some(mark) = marks.iter_mut().find(|mark| mark.pages == index + 1) {
            mark.listed = Some(listed);
        }
        Ok(())
    }

    /// A copy has run once a token after its mark has.
    fn cache_snapshots(&mut self, lease: &mut Lease, tokens: usize) -> Result<()> {
        let size = self.pool.page_size();
        for mark in lease.marks.iter_mut().filter(|mark| mark.pages * size < tokens) {
            let Some(page) = mark.listed else { continue };
            for (group, blocks) in mark.snapshot.drain(..) {
                self.companions.attach(&mut self.pool, page, group, &blocks)?;
                blocks.into_iter().try_for_each(|block| self.pool.free(block))?;
            }
        }
        Ok(())
    }

    /// Frees the pages that no row from `position` on reads. They far outnumber all others, so unless
    /// a mark needs them, they are the first to be handed out again.
    fn slide(&mut self, lease: &mut Lease, position: usize) -> Result<()> {
        let size = self.pool.page_size();
        for run in &mut lease.table.runs {
            let retention = run.group.retention;
            for (page, block) in run.drain_before(retention.first_page(position, size)) {
                if lease.marks.iter().any(|mark| mark.window(retention, size).contains(&page)) {
                    self.pool.free(block)?;
                } else {
                    self.pool.discard(block)?;
                }
            }
        }
        Ok(())
    }
}

//! Moves waiting requests into a step.

use super::{Batch, Scheduler, Slot};
use crate::engine::sequence::Sequence;
use crate::error::{Error, Result};
use crate::kv::{BlockTable, PageCopy, PrefixCursor};

/// A request waits a step or two for another's pages if they spare it this share of a step's rows.
const WORTH_WAITING_DIVISOR: usize = 8;

/// The pages that a request starts with.
struct Start {
    table: BlockTable,
    cursor: PrefixCursor,
    copy: Option<PageCopy>,
}

impl Scheduler {
    /// Admits requests while the step and the pool have room.
    pub(super) fn admit(&mut self, batch: &mut Batch) -> Result<()> {
        let has_room = |batch: &Batch, max| batch.spare_rows > 0 && batch.parts.len() < max;
        if self.is_full || self.waiting.is_empty() || !has_room(batch, self.limits.max_sequences) {
            return Ok(());
        }
        // A free page for each sequence that may grow keeps a newcomer from being preempted at once.
        let may_grow = |sequence: &Sequence, size| usize::from(sequence.may_need_page(size));
        let size = self.limits.page_size;
        let mut headroom: usize =
            self.running.iter().map(|&slot| may_grow(&self.sequences[slot], size)).sum();

        while has_room(batch, self.limits.max_sequences)
            && let Some((_, &slot)) = self.waiting.first_key_value()
            && let Some(start) = self.start(slot, headroom, batch.spare_rows)?
        {
            batch.copies.extend(start.copy);
            self.run(slot, start)?;
            headroom += may_grow(&self.sequences[slot], size);
            self.add(slot, batch)?;
        }
        Ok(())
    }

    /// What the request can share, if it should start now.
    fn start(&mut self, slot: Slot, headroom: usize, spare_rows: usize) -> Result<Option<Start>> {
        let Some(mut start) = self.share(slot)? else { return Ok(None) };
        let sequence = &self.sequences[slot];
        let needed = sequence.tokens.len().div_ceil(self.limits.page_size);
        self.is_full = needed - start.table.pages().len() + headroom > self.pages.free_pages();
        let shared = start.table.token_count();
        let has_rows = sequence.whole_length(shared + spare_rows) > shared;
        if self.is_full || !has_rows || self.will_be_cached(sequence, shared) {
            self.pages.release(&mut start.table)?;
            return Ok(None);
        }
        Ok(Some(start))
    }

    /// Takes pages from the request's source if that still runs, and else from the cache.
    fn share(&mut self, slot: Slot) -> Result<Option<Start>> {
        let sequence @ Sequence { tokens, extras, source, .. } = &self.sequences[slot];
        // The last token always runs, to give logits.
        let shareable = &tokens[..sequence.whole_length(tokens.len() - 1)];
        if let Some(&source) = source.and_then(|source| self.slots.get(&source)) {
            let source = &self.sequences[source].table;
            if source.token_count() < shareable.len() {
                return Ok(None);
            }
            return match self.pages.fork(source, shareable.len()) {
                Ok((table, copy)) => Ok(Some(Start { table, cursor: Default::default(), copy })),
                Err(Error::OutOfPages { .. }) => Ok(None),
                Err(error) => Err(error),
            };
        }
        let found = self.cache.as_ref().map(|cache| cache.find(&mut self.pages, shareable, extras));
        let (table, cursor) = found.unwrap_or_default();
        Ok(Some(Start { table, cursor, copy: None }))
    }

    /// Whether a running request is computing much of what follows the `shared` tokens. Requests
    /// that arrive together then compute their common start once.
    fn will_be_cached(&self, sequence: &Sequence, shared: usize) -> bool {
        let saving = (self.limits.max_rows / WORTH_WAITING_DIVISOR).max(1);
        let end = (shared + saving).next_multiple_of(self.limits.page_size);
        if self.cache.is_none() || end >= sequence.tokens.len() {
            return false;
        }
        self.running.iter().map(|&slot| &self.sequences[slot]).any(|other| {
            other.cursor.token_count() < end
                && other.tokens.starts_with(&sequence.tokens[..end])
                && other.extras == sequence.extras
        })
    }

    /// Reserves pages for all known tokens, so that a prompt never runs out of them halfway.
    fn run(&mut self, slot: Slot, start: Start) -> Result<()> {
        let sequence = &mut self.sequences[slot];
        let shared = start.table.token_count();
        (sequence.table, sequence.cursor, sequence.source) = (start.table, start.cursor, None);
        self.pages.reserve(&mut sequence.table, sequence.tokens.len() - shared)?;
        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(shared);
            self.totals.prompt_tokens += sequence.prompt_length as u64;
            self.totals.cached_tokens += shared as u64;
            self.totals.prefix_hits += u64::from(shared > 0);
        }
        self.waiting.remove(&sequence.id);
        self.running.push(slot);
        Ok(())
    }
}

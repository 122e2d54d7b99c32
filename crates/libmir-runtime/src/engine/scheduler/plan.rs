//! Fills one step.

use super::{Scheduler, Slot};
use crate::backend::SequenceStep;
use crate::error::Result;
use crate::kv::PageCopy;

/// One sequence's share of a step.
pub(super) struct Part {
    pub slot: Slot,
    pub rows: usize,
    /// The sequence's length with those rows.
    pub length: usize,
}

/// A planned step.
pub(crate) struct Batch {
    /// To be enqueued before the step.
    pub copies: Vec<PageCopy>,
    pub(super) parts: Vec<Part>,
    /// The rows that the step could still take.
    pub(super) spare_rows: usize,
}

impl Scheduler {
    /// The next step, if one can be enqueued now. At most one may be unread, so a token that is
    /// not known yet is always one that the previous step samples.
    pub fn plan(&mut self, has_unread: bool) -> Result<Option<Batch>> {
        while !self.can_continue() {
            // The unread step may bring the token or free the pages. Preempting only after it
            // also means that a victim's pages are free at once.
            if has_unread {
                return Ok(None);
            }
            self.preempt_newest()?;
        }
        let parts = Vec::with_capacity(self.running.len());
        let mut batch = Batch { copies: Vec::new(), parts, spare_rows: self.limits.max_rows };
        for index in 0..self.running.len() {
            self.add(self.running[index], &mut batch)?;
        }
        self.admit(&mut batch)?;
        if batch.parts.is_empty() {
            return Ok(None);
        }
        self.commit(&mut batch);
        Ok(Some(batch))
    }

    /// The batch's sequences, as an executor takes them.
    pub fn sequences(&self, batch: &Batch) -> Vec<SequenceStep<'_>> {
        batch.parts.iter().map(|part| self.sequences[part.slot].step(part.rows)).collect()
    }

    /// Whether every running sequence has what its next row needs.
    fn can_continue(&self) -> bool {
        let mut needed = 0;
        for sequence in self.running.iter().map(|&slot| &self.sequences[slot]) {
            if sequence.awaits_mask() {
                return false;
            }
            needed += usize::from(sequence.needs_page(self.limits.page_size));
        }
        needed <= self.pages.free_pages()
    }

    /// The victim keeps its tokens, and later runs those that the prefix cache has lost.
    fn preempt_newest(&mut self) -> Result<()> {
        let Some(slot) = self.running.pop() else { return Ok(()) };
        let sequence = &mut self.sequences[slot];
        self.waiting.insert(sequence.id, slot);
        self.totals.preemptions += 1;
        self.is_full = false;
        self.pages.release(&mut sequence.table)
    }

    /// Gives a running sequence as many rows as it has, or as are left, in whole spans.
    pub(super) fn add(&mut self, slot: Slot, batch: &mut Batch) -> Result<()> {
        let sequence = &mut self.sequences[slot];
        let (enqueued, pending) = (sequence.table.token_count(), sequence.pending_rows());
        let length = sequence.whole_length(enqueued + pending.min(batch.spare_rows));
        let rows = length - enqueued;
        // Nobody overtakes a span that waits for room, or it might never get any.
        batch.spare_rows = batch.spare_rows.saturating_sub(pending);
        if rows == 0 {
            return Ok(());
        }
        if sequence.needs_page(self.limits.page_size) {
            self.pages.reserve(&mut sequence.table, rows)?;
        }
        batch.parts.push(Part { slot, rows, length });
        Ok(())
    }

    /// Tables grow last, so that a fork shares only tokens that earlier steps have written.
    fn commit(&mut self, batch: &mut Batch) {
        for part in &batch.parts {
            let sequence = &mut self.sequences[part.slot];
            sequence.table.set_token_count(part.length);
            sequence.unread += 1;
        }
        // A back end can give the leading one-row sequences to its decode kernels.
        if self.limits.max_rows - batch.spare_rows > batch.parts.len() {
            batch.parts.sort_by_key(|part| part.rows > 1);
        }
        self.totals.steps += 1;
    }
}

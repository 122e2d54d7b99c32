//! Moves waiting requests into a step.

use super::plan::PlannedStep;
use super::{Scheduler, Slot};
use crate::engine::sequence::Sequence;
use crate::error::{Error, Result};
use crate::kv::{Lease, PageCopy};

/// A request waits a step or two for another's pages if they spare it this share of a step's rows.
const WORTH_WAITING_DIVISOR: usize = 8;

/// A chat's next turn may differ in this many of the prompt's last tokens, which open the answer.
const REWRITTEN_TOKENS: usize = 16;

/// The waiting requests among which short ones are looked for.
const SEARCHED_REQUESTS: usize = 1024;

#[derive(PartialEq)]
enum Admission {
    Started,
    LacksBlocks,
    Waits,
}

impl Scheduler {
    /// Admits requests in their order, while the step and the pool have room.
    pub(super) fn admit(&mut self, step: &mut PlannedStep) -> Result<()> {
        let has_room = |step: &PlannedStep, max| step.spare_rows > 0 && step.parts.len() < max;
        let is_full = self.too_few_blocks.is_some_and(|blocks| step.spare_blocks <= blocks);
        if is_full || self.waiting.is_empty() || !has_room(step, self.limits.max_sequences) {
            return Ok(());
        }
        let (mut headroom, mut admission) = (self.headroom(), Admission::Started);
        while admission == Admission::Started
            && has_room(step, self.limits.max_sequences)
            && let Some((_, &slot)) = self.waiting.first_key_value()
        {
            admission = self.start(slot, &mut headroom, step)?;
        }
        self.too_few_blocks = (admission == Admission::LacksBlocks).then_some(step.spare_blocks);
        Ok(())
    }

    /// While the prompt in `slot` has steps to go, lets short ones take up to half of each.
    pub(super) fn admit_beside(&mut self, slot: Slot, step: &mut PlannedStep) -> Result<()> {
        let (long, kept_rows) = (&self.sequences[slot], self.limits.chunk_rows.div_ceil(2));
        if long.pending_rows() <= self.limits.chunk_rows || long.least_rows() > 1 {
            return Ok(());
        }
        let mut headroom = self.headroom() + self.cache.blocks_to_grow(&long.lease, kept_rows);
        let waiting: Vec<_> = self.waiting.values().take(SEARCHED_REQUESTS).copied().collect();
        for slot in waiting {
            let fits = self.sequences[slot].tokens.len() + kept_rows <= step.spare_rows
                && step.parts.len() + 1 < self.limits.max_sequences;
            if fits && self.start(slot, &mut headroom, step)? == Admission::LacksBlocks {
                break;
            }
        }
        Ok(())
    }

    /// A free page for each sequence that may grow keeps a newcomer from being preempted at once.
    fn headroom(&self) -> usize {
        self.running.iter().map(|&slot| self.next_page(slot)).sum()
    }

    fn next_page(&self, slot: Slot) -> usize {
        let may_grow = self.sequences[slot].may_need_page(self.limits.page_size);
        usize::from(may_grow) * self.limits.groups.page_blocks()
    }

    /// Starts the request and adds it to the step, if it should start now.
    fn start(
        &mut self,
        slot: Slot,
        headroom: &mut usize,
        step: &mut PlannedStep,
    ) -> Result<Admission> {
        let claimed = self.cache.free_blocks() - step.spare_blocks;
        let Some((mut lease, copies)) = self.share(slot)? else { return Ok(Admission::Waits) };
        let (sequence, shared) = (&self.sequences[slot], lease.token_count());
        let needed = self.blocks_to_run(sequence, &lease) + claimed.max(*headroom);
        let is_full = needed > self.cache.free_blocks();
        let has_rows = sequence.whole_length(shared + self.span_room(step)) > shared;
        if is_full || !has_rows || self.will_be_cached(sequence, shared) {
            self.cache.release(&mut lease)?;
            return Ok(if is_full { Admission::LacksBlocks } else { Admission::Waits });
        }
        self.run(slot, lease)?;
        step.copies.extend(copies);
        let unclaimed = self.cache.free_blocks() - claimed;
        step.spare_blocks = unclaimed;
        self.add(slot, step);
        *headroom += self.next_page(slot) + unclaimed - step.spare_blocks;
        Ok(Admission::Started)
    }

    /// Takes pages from the request's source if that still has them, and else from the cache.
    fn share(&mut self, slot: Slot) -> Result<Option<(Lease, Vec<PageCopy>)>> {
        let sequence = &self.sequences[slot];
        let content = sequence.shareable();
        if let Some(&source) = sequence.source.and_then(|source| self.slots.get(&source)) {
            let (source, tokens) = (&self.sequences[source].lease, content.tokens.len());
            if source.token_count() < tokens {
                return Ok(None);
            }
            if self.cache.can_fork(source, tokens) {
                return match self.cache.fork(source, tokens) {
                    Err(Error::OutOfPages { .. }) => Ok(None),
                    forked => forked.map(Some),
                };
            }
        }
        self.cache.find(content).map(Some)
    }

    /// The blocks that a request lacks for its known tokens, in full chunks and with a snapshot. If
    /// nothing else runs, nothing will free more, so the least must do.
    fn blocks_to_run(&self, sequence: &Sequence, lease: &Lease) -> usize {
        let (tokens, limits) = (sequence.tokens.len(), &self.limits);
        let (rows, snapshot) = match self.running[..] {
            [] => (sequence.longest_span(), 0),
            _ => (
                limits.chunk_rows.max(sequence.longest_span()),
                usize::from(self.cache.has_prefix_cache()) * self.cache.state_blocks(),
            ),
        };
        let peak = limits.groups.peak_blocks(tokens, rows, limits.page_size);
        let all = self.cache.blocks_to_grow(lease, tokens - lease.token_count());
        all.min(peak.saturating_sub(lease.table().blocks().count())) + snapshot
    }

    /// Whether a running request is computing much of what follows the `shared` tokens. Requests
    /// that arrive together then compute their common start once.
    fn will_be_cached(&self, sequence: &Sequence, shared: usize) -> bool {
        let saving = (self.limits.chunk_rows / WORTH_WAITING_DIVISOR).max(1);
        let end = (shared + saving).next_multiple_of(self.limits.page_size);
        if !self.cache.has_prefix_cache() || end > sequence.shareable().tokens.len() {
            return false;
        }
        self.running.iter().map(|&slot| &self.sequences[slot]).any(|other| {
            other.lease.cached_tokens() < end
                && other.tokens.starts_with(&sequence.tokens[..end])
                && other.extras == sequence.extras
        })
    }

    fn run(&mut self, slot: Slot, mut lease: Lease) -> Result<()> {
        let (sequence, shared) = (&mut self.sequences[slot], lease.token_count());
        self.cache.reserve(&mut lease, sequence.tokens.len() - shared)?;
        // A prompt that is sent again, and a chat's next turn, go on from near its end.
        let last = sequence.prompt_length - 1;
        let ends = [last.saturating_sub(REWRITTEN_TOKENS), last];
        // One snapshot serves both.
        let ends = if self.limits.groups.has_state() { &ends[..1] } else { &ends };
        for &tokens in sequence.branch_points.iter().chain(ends) {
            self.cache.mark(&mut lease, sequence.shareable(), tokens.min(last));
        }
        (sequence.lease, sequence.source) = (lease, None);
        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(shared);
            self.totals.prompt_tokens += sequence.prompt_length as u64;
            self.totals.cached_tokens += shared as u64;
            self.totals.prefix_hits += u64::from(shared > 0);
        }
        let rank = sequence.rank();
        self.waiting.remove(&rank);
        let place = self.running.partition_point(|&other| self.sequences[other].rank() < rank);
        self.running.insert(place, slot);
        Ok(())
    }
}

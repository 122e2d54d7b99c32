//! Decides what each step runs, and keeps the books. It never touches an executor.
//!
//! Requests are served strictly in the order of their ids: the oldest waiting one is admitted
//! next, and the newest running one is preempted first. Since any request fits in the pool alone,
//! the oldest always goes on.

mod admission;
mod plan;

use std::collections::BTreeMap;

pub(super) use plan::Batch;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::sequence::Sequence;
use super::{EngineOptions, Event, FinishReason, Prompt, RequestId, RequestOptions, Statistics};
use crate::backend::{Limits, LogProbabilities, NO_TOKEN, StepOutput};
use crate::error::{Error, Result};
use crate::kv::{PageAllocator, PrefixCache};

/// A sequence's key in the slab.
type Slot = usize;

pub(super) struct Scheduler {
    limits: Limits,
    max_waiting: usize,
    /// Answers have no id from here on.
    vocabulary: usize,
    pages: PageAllocator,
    cache: Option<PrefixCache>,
    /// An ended sequence stays here, with its pages, until its last step has been read.
    sequences: Slab<Sequence>,
    /// The requests that have not ended.
    slots: FxHashMap<RequestId, Slot>,
    /// Oldest first. Only the last can be in the middle of its prompt.
    running: Vec<Slot>,
    waiting: BTreeMap<RequestId, Slot>,
    /// The next waiting request did not fit, and nothing has left since.
    is_full: bool,
    next_id: u64,
    totals: Statistics,
    events: Vec<Event>,
}

impl Scheduler {
    pub fn new(limits: Limits, options: EngineOptions) -> Result<Self> {
        Ok(Self {
            limits,
            max_waiting: options.max_waiting.unwrap_or(usize::MAX),
            vocabulary: limits.sampled_vocabulary,
            pages: PageAllocator::new(limits.page_size, limits.page_count)?,
            cache: options.prefix_cache.then(PrefixCache::new),
            sequences: Slab::new(),
            slots: FxHashMap::default(),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            is_full: false,
            next_id: 0,
            totals: Statistics::default(),
            events: Vec::new(),
        })
    }

    pub fn limit_vocabulary(&mut self, vocabulary: usize) {
        self.vocabulary = self.vocabulary.min(vocabulary);
    }

    pub fn submit(
        &mut self,
        prompt: Prompt,
        options: RequestOptions,
        source: Option<RequestId>,
    ) -> Result<RequestId> {
        if self.waiting.len() >= self.max_waiting {
            return Err(Error::QueueFull { max_waiting: self.max_waiting });
        }
        let id = RequestId(self.next_id);
        let mut sequence = Sequence::new(id, prompt, options, self.vocabulary, &self.limits)?;
        sequence.source = source;
        let slot = self.sequences.insert(sequence);
        self.slots.insert(id, slot);
        self.waiting.insert(id, slot);
        self.next_id += 1;
        Ok(id)
    }

    pub fn fork(&mut self, source: RequestId, mut options: RequestOptions) -> Result<RequestId> {
        let sequence = &self.sequences[self.slot(source)?];
        options.cache_scope = options.cache_scope.or_else(|| sequence.cache_scope.clone());
        self.submit(sequence.to_prompt(), options, Some(source))
    }

    pub fn cancel(&mut self, request: RequestId) -> Result<()> {
        let slot = self.slot(request)?;
        self.end(slot, Ok(FinishReason::Cancelled));
        self.retire(slot)
    }

    /// Takes the results of the oldest step in flight.
    pub fn complete(&mut self, batch: &Batch, mut output: StepOutput) -> Result<()> {
        self.events.reserve(batch.parts.len());
        for (index, part) in batch.parts.iter().enumerate() {
            let sequence = &mut self.sequences[part.slot];
            sequence.unread -= 1;
            if !sequence.has_ended {
                let token = output.tokens.get(index).copied().unwrap_or(NO_TOKEN);
                let mut figures = output.log_probabilities.get_mut(index).and_then(Option::take);
                if let Some(figures) = &mut figures {
                    figures.top.retain(|best| (best.token as usize) < self.vocabulary);
                }
                match self.advance(part.slot, part.length, token, figures).transpose() {
                    Some(outcome) => self.end(part.slot, outcome),
                    None => continue,
                }
            }
            self.retire(part.slot)?;
        }
        Ok(())
    }

    /// Fails the requests of a step that is no longer in flight, and whose results are lost.
    pub fn abandon(&mut self, batch: &Batch, error: &Error) -> Result<()> {
        for part in &batch.parts {
            let sequence = &mut self.sequences[part.slot];
            sequence.unread -= 1;
            if !sequence.has_ended {
                self.end(part.slot, Err(error.clone()));
            }
            self.retire(part.slot)?;
        }
        Ok(())
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty() && self.events.is_empty()
    }

    pub fn statistics(&self) -> Statistics {
        Statistics {
            running: self.running.len(),
            waiting: self.waiting.len(),
            free_pages: self.pages.free_pages(),
            cached_pages: self.pages.cached_pages(),
            ..self.totals
        }
    }

    fn slot(&self, request: RequestId) -> Result<Slot> {
        self.slots.get(&request).copied().ok_or(Error::UnknownRequest { request })
    }

    /// Takes what the model sampled after a sequence's first `length` tokens.
    fn advance(
        &mut self,
        slot: Slot,
        length: usize,
        token: u32,
        log_probabilities: Option<LogProbabilities>,
    ) -> Result<Option<FinishReason>> {
        // Pages enter the cache only behind this check, so NaN never reaches another request.
        if token == NO_TOKEN {
            return Err(Error::InvalidLogits { tokens: length });
        }
        let sequence = &mut self.sequences[slot];
        if let Some(cache) = &mut self.cache
            && length >= sequence.cursor.token_count() + self.limits.page_size
        {
            let Sequence { cursor, table, tokens, extras, .. } = sequence;
            cache.insert(&mut self.pages, cursor, table, &tokens[..length], extras)?;
        }
        if length < sequence.tokens.len() {
            return Ok(None);
        }
        sequence.accept(token, log_probabilities, &self.limits, &mut self.events)
    }

    fn end(&mut self, slot: Slot, outcome: Result<FinishReason>) {
        let sequence = &mut self.sequences[slot];
        self.events.push(sequence.finish(outcome));
        self.slots.remove(&sequence.id);
        if self.waiting.remove(&sequence.id).is_none() {
            self.running.retain(|&running| running != slot);
        }
    }

    /// Frees the pages of an ended sequence, unless a step in flight still writes them.
    fn retire(&mut self, slot: Slot) -> Result<()> {
        if self.sequences[slot].unread > 0 {
            return Ok(());
        }
        self.is_full = false;
        self.pages.release(&mut self.sequences.remove(slot).table)
    }
}

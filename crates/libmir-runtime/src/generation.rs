use std::collections::VecDeque;
use std::iter::FusedIterator;

use uuid::Uuid;

use crate::backend::{
    Executor, Input, MAX_STEPS_IN_FLIGHT, NO_TOKEN, SamplingLogits, SequenceStep, Step,
};
use crate::error::{Error, check_positive, check_setting};
use crate::kv::{BlockTable, PageAllocator};

/// How an answer is sampled, and when it ends.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// How each token is chosen.
    pub sampling: SamplingLogits,
    /// Tokens that end the answer, and are no part of it.
    pub stop_tokens: Vec<u32>,
}

impl GenerationOptions {
    /// Up to `max_tokens` greedy tokens, with no stop token.
    pub fn new(max_tokens: usize) -> Self {
        Self { max_tokens, sampling: SamplingLogits::None, stop_tokens: Vec::new() }
    }

    /// Sets [`sampling`](Self::sampling).
    #[must_use]
    pub fn with_sampling(self, sampling: impl Into<SamplingLogits>) -> Self {
        Self { sampling: sampling.into(), ..self }
    }

    /// Sets [`stop_tokens`](Self::stop_tokens).
    #[must_use]
    pub fn with_stop_tokens(self, stop_tokens: impl Into<Vec<u32>>) -> Self {
        Self { stop_tokens: stop_tokens.into(), ..self }
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose this stop token.
    Stop(u32),
    /// The answer reached [`GenerationOptions::max_tokens`].
    Length,
    /// The context is full.
    Context,
}

/// The answer to one prompt, as an iterator of tokens.
///
/// The prompt goes through in chunks. Each later step is enqueued before the token that it
/// continues from is read, so that a device never waits for the host. However the answer ends (an
/// error and an early drop included), the executor is left with nothing in flight, and the pages
/// are given back.
///
/// ```
/// use libmir_runtime::backend::Executor;
/// use libmir_runtime::kv::PageAllocator;
/// use libmir_runtime::{Generation, GenerationOptions};
///
/// fn answer<E: Executor>(session: &mut E, prompt: &[u32]) -> Result<Vec<u32>, E::Error> {
///     let limits = session.limits();
///     let mut pages = PageAllocator::new(limits.page_size, limits.page_count)?;
///     Generation::new(session, &mut pages, prompt, GenerationOptions::new(64))?.collect()
/// }
/// ```
pub struct Generation<'a, E: Executor> {
    executor: &'a mut E,
    pages: &'a mut PageAllocator,
    prompt: &'a [u32],
    options: GenerationOptions,
    id: Uuid,
    table: BlockTable,
    /// The sequence's length in the last step that the limits allow.
    last_length: usize,
    /// The sequence's length in each unread step, oldest first.
    in_flight: VecDeque<usize>,
    finish_reason: Option<FinishReason>,
    closed: bool,
}

impl<'a, E: Executor> Generation<'a, E> {
    /// Checks the prompt, and that `pages` can hold the longest answer. Nothing runs until the
    /// first token is asked for. The executor must have no step in flight.
    pub fn new(
        executor: &'a mut E,
        pages: &'a mut PageAllocator,
        prompt: &'a [u32],
        options: GenerationOptions,
    ) -> Result<Self, E::Error> {
        let limits = executor.limits();
        limits.check_tokens(prompt)?;
        options.sampling.check()?;
        check_positive("max_tokens", options.max_tokens)?;
        let pages_match = pages.page_size() == limits.page_size;
        check_setting(
            "the allocator's page size",
            pages.page_size(),
            pages_match,
            "the session's",
        )?;

        // The answer's last token is never fed back, so it needs no place in the cache.
        let last_length =
            prompt.len().saturating_add(options.max_tokens - 1).min(limits.max_context);
        let table = BlockTable::new();
        pages.pages_to_grow(&table, last_length)?;
        Ok(Self {
            executor,
            pages,
            prompt,
            options,
            id: Uuid::new_v4(),
            table,
            last_length,
            in_flight: VecDeque::with_capacity(MAX_STEPS_IN_FLIGHT),
            finish_reason: None,
            closed: false,
        })
    }

    /// Why the answer ended, once it has ended without an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason
    }

    fn next_token(&mut self) -> Result<Option<u32>, E::Error> {
        let (length, token) = self.next_sample()?;
        if token == NO_TOKEN {
            return Err(Error::InvalidLogits { tokens: length }.into());
        }
        if self.options.stop_tokens.contains(&token) {
            self.finish_reason = Some(FinishReason::Stop(token));
            return Ok(None);
        }
        if length - self.prompt.len() + 1 == self.options.max_tokens {
            self.finish_reason = Some(FinishReason::Length);
        } else if length == self.last_length {
            self.finish_reason = Some(FinishReason::Context);
        }
        Ok(Some(token))
    }

    /// Reads up to the next step that has seen the whole prompt, and returns its length and token.
    fn next_sample(&mut self) -> Result<(usize, u32), E::Error> {
        loop {
            while self.in_flight.len() < MAX_STEPS_IN_FLIGHT
                && self.table.token_count() < self.last_length
            {
                self.enqueue()?;
            }
            let length = self.in_flight.pop_front().ok_or(Error::NothingToRead)?;
            let output = self.executor.read()?;
            if length >= self.prompt.len() {
                return Ok((length, output.tokens.first().copied().unwrap_or(NO_TOKEN)));
            }
        }
    }

    fn enqueue(&mut self) -> Result<(), E::Error> {
        let unseen = self.prompt.get(self.table.token_count()..).unwrap_or_default();
        let chunk = &unseen[..unseen.len().min(self.executor.limits().max_rows)];
        let input = if chunk.is_empty() { Input::Sampled } else { Input::Tokens(chunk) };
        let inside_prompt = chunk.len() < unseen.len();
        let sampling = if inside_prompt { SamplingLogits::None } else { self.options.sampling };

        self.pages.grow(&mut self.table, input.rows())?;
        let sequence = SequenceStep::new(self.id, input, &self.table, sampling);
        self.executor.enqueue(&Step::new(&[sequence]))?;
        self.in_flight.push_back(self.table.token_count());
        Ok(())
    }

    /// Waits for the steps that ran ahead, and only then frees the pages that they write to.
    fn close(&mut self) -> Result<(), E::Error> {
        self.closed = true;
        let mut outcome = Ok(());
        while self.in_flight.pop_front().is_some() {
            outcome = outcome.and(self.executor.read().map(drop));
        }
        self.pages.release(&mut self.table)?;
        outcome
    }
}

impl<E: Executor> Iterator for Generation<'_, E> {
    type Item = Result<u32, E::Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.closed {
            return None;
        }
        let token = self.next_token();
        if token.is_err() || self.finish_reason.is_some() {
            let closed = self.close();
            return token.and_then(|token| closed.map(|()| token)).transpose();
        }
        token.transpose()
    }
}

impl<E: Executor> FusedIterator for Generation<'_, E> {}

impl<E: Executor> Drop for Generation<'_, E> {
    fn drop(&mut self) {
        // Nobody wants these steps' results; a lasting fault shows again in the next call.
        let _ = self.close();
    }
}

//! Times one cell by the wall clock. Steps are greedy, and the host reads every token.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use libmir_runtime::Uuid;
use libmir_runtime::backend::{Executor, Input, NO_TOKEN, SamplingLogits, SequenceStep, Step};
use libmir_runtime::kv::{BlockTable, PageAllocator};

use crate::backend::Session;

/// `batch` sequences of `prompt` tokens, and then `generate` decode steps. The decode steps are
/// timed if there are any, and otherwise the prefill.
#[derive(Clone, Copy)]
pub struct Workload {
    pub batch: usize,
    pub prompt: usize,
    pub generate: usize,
}

impl Workload {
    pub fn is_decode(&self) -> bool {
        self.generate > 0
    }

    /// The final length of each sequence.
    pub fn length(&self) -> usize {
        self.prompt.saturating_add(self.generate)
    }

    pub fn timed_tokens(&self) -> usize {
        self.batch * if self.is_decode() { self.generate } else { self.prompt }
    }

    pub fn median_time(&self, session: &mut Session, runs: NonZeroUsize) -> Result<Duration> {
        self.time(session)?;
        let mut times = (0..runs.get()).map(|_| self.time(session)).collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        Ok(times[times.len() / 2])
    }

    fn time(&self, session: &mut Session) -> Result<Duration> {
        let limits = *session.limits();
        let prompts: Vec<_> =
            (0..self.batch).map(|row| random_tokens(row, self.prompt, limits.vocabulary)).collect();
        let mut run = Run {
            session,
            pages: PageAllocator::new(limits.page_size, limits.page_count)?,
            sequences: (0..self.batch).map(|_| (Uuid::new_v4(), BlockTable::new())).collect(),
        };

        let mut started = Instant::now();
        let mut first_tokens = Vec::new();
        for (row, prompt) in prompts.iter().enumerate() {
            let chunks = prompt.chunks(limits.max_rows).map(|chunk| vec![Input::Tokens(chunk)]);
            first_tokens.extend(run.steps(row, chunks)?);
        }
        if self.is_decode() {
            started = Instant::now();
            let first = first_tokens.chunks(1).map(Input::Tokens).collect();
            let later = std::iter::repeat_n(vec![Input::Sampled; self.batch], self.generate - 1);
            run.steps(0, std::iter::once(first).chain(later))?;
        }
        Ok(started.elapsed())
    }
}

struct Run<'a> {
    session: &'a mut Session,
    pages: PageAllocator,
    sequences: Vec<(Uuid, BlockTable)>,
}

impl Run<'_> {
    /// Runs steps for the sequences from `first` on, each enqueued before the one before it is
    /// read. Returns the last step's tokens.
    fn steps<'t>(
        &mut self,
        first: usize,
        steps: impl Iterator<Item = Vec<Input<'t>>>,
    ) -> Result<Vec<u32>> {
        for (index, inputs) in steps.enumerate() {
            self.enqueue(first, &inputs)?;
            if index > 0 {
                self.read()?;
            }
        }
        self.read()
    }

    fn enqueue(&mut self, first: usize, inputs: &[Input]) -> Result<()> {
        let mut step = Vec::with_capacity(inputs.len());
        for ((id, table), &input) in self.sequences[first..].iter_mut().zip(inputs) {
            self.pages.grow(table, input.rows())?;
            step.push(SequenceStep::new(*id, input, table, SamplingLogits::None));
        }
        Ok(self.session.enqueue(&Step::new(&step))?)
    }

    fn read(&mut self) -> Result<Vec<u32>> {
        let tokens = self.session.read()?.tokens;
        ensure!(!tokens.contains(&NO_TOKEN), "the model's logits hold NaN or no finite value");
        Ok(tokens)
    }
}

/// Differs from row to row, and is the same in every run.
fn random_tokens(row: usize, count: usize, vocabulary: usize) -> Vec<u32> {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    (0..count).map(|at| (hasher.hash_one((row, at)) % vocabulary as u64) as u32).collect()
}

//! Times one cell by the wall clock. Steps are greedy, and the host reads every token.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use libmir_runtime::Uuid;
use libmir_runtime::backend::{Executor, Input, NO_TOKEN, SamplingLogits, SequenceStep, Step};
use libmir_runtime::kv::{BlockTable, PageAllocator};

use super::routing::Routing;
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

    /// Repeats the decode steps of a timed run, and waits after each for the experts it chose.
    pub fn routing(&self, session: &mut Session) -> Result<Option<Routing>> {
        let prompts = self.prompts(session);
        let mut run = Run::new(session, self.batch)?;
        let mut tokens = run.prefill(&prompts)?;
        let mut steps = Vec::new();
        for _ in 0..self.generate {
            let inputs: Vec<_> = tokens.chunks(1).map(Input::Tokens).collect();
            run.enqueue(0, &inputs)?;
            tokens = run.read()?;
            steps.push(run.session.read_routing()?);
        }
        Ok(Routing::of(&steps))
    }

    fn prompts(&self, session: &Session) -> Vec<Vec<u32>> {
        let vocabulary = session.limits().vocabulary;
        (0..self.batch).map(|row| random_tokens(row, self.prompt, vocabulary)).collect()
    }

    fn time(&self, session: &mut Session) -> Result<Duration> {
        let prompts = self.prompts(session);
        let mut run = Run::new(session, self.batch)?;

        let mut started = Instant::now();
        let first_tokens = run.prefill(&prompts)?;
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

impl<'a> Run<'a> {
    fn new(session: &'a mut Session, batch: usize) -> Result<Self> {
        let pages = PageAllocator::new(session.limits().page_size, session.limits().page_count)?;
        let sequences = (0..batch).map(|_| (Uuid::new_v4(), BlockTable::new())).collect();
        Ok(Self { session, pages, sequences })
    }

    /// Runs each sequence's prompt, and returns the token that follows each.
    fn prefill(&mut self, prompts: &[Vec<u32>]) -> Result<Vec<u32>> {
        let max_rows = self.session.limits().max_rows;
        let mut tokens = Vec::new();
        for (row, prompt) in prompts.iter().enumerate() {
            let chunks = prompt.chunks(max_rows).map(|chunk| vec![Input::Tokens(chunk)]);
            tokens.extend(self.steps(row, chunks)?);
        }
        Ok(tokens)
    }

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

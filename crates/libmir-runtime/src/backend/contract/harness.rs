use uuid::Uuid;

use crate::backend::executor::Executor;
use crate::backend::limits::Limits;
use crate::backend::options::SessionOptions;
use crate::backend::output::StepOutput;
use crate::backend::sampling::SamplingLogits;
use crate::backend::step::{Input, Positions, Readback, SequenceStep, Step};
use crate::kv::{BlockTable, CacheManager, Content, Lease, PageCopy};

pub(super) const LENGTH: usize = 30;
pub(super) const SAMPLED_VOCABULARY: usize = 31;
pub(super) const ALL_LOGITS: Readback = Readback::Logits(Positions::All);

/// An executor, with a text and what it makes of that in one step.
pub(super) struct Harness<E> {
    pub executor: E,
    pub limits: Limits,
    pub cache: CacheManager,
    pub text: Vec<u32>,
    logits: Vec<f32>,
    tolerance: f32,
}

pub(super) fn sequence<'a>(id: u128, input: Input<'a>, table: &'a BlockTable) -> SequenceStep<'a> {
    SequenceStep::new(Uuid::from_u128(id), input, table, SamplingLogits::None)
}

impl<E: Executor> Harness<E> {
    pub fn options() -> SessionOptions {
        let options = SessionOptions::new().with_page_size(4).with_capacity(64, 48);
        options.with_max_sequences(4).with_sampled_vocabulary(SAMPLED_VOCABULARY)
    }

    pub fn new(executor: E, tolerance: f32) -> Self {
        let limits = *executor.limits();
        let cache = limits.cache_manager().expect("the limits describe a pool");
        let text = (0..LENGTH as u32).map(|index| (index * index + 3 * index + 1) % 29).collect();
        let mut harness = Self { executor, limits, cache, text, logits: Vec::new(), tolerance };
        let mut lease = harness.cache.start();
        harness.logits = harness.feed(&mut lease, LENGTH, &[]);
        assert_eq!(harness.logits.len(), LENGTH * limits.vocabulary, "a row of logits a token");
        harness.cache.release(&mut lease).expect("its blocks are its own");
        harness
    }

    pub fn run(&mut self, step: &Step) -> StepOutput {
        self.executor.enqueue(step).expect("a valid step is taken");
        self.read()
    }

    pub fn enqueue(&mut self, sequences: &[SequenceStep]) {
        self.executor.enqueue(&Step::new(sequences)).expect("a valid step is taken");
    }

    pub fn read(&mut self) -> StepOutput {
        self.executor.read().expect("a step is read")
    }

    /// A lease that counts `tokens`, of which none has run.
    pub fn lease(&mut self, tokens: usize) -> Lease {
        let mut lease = self.cache.start();
        self.grow(&mut lease, tokens);
        lease
    }

    pub fn grow(&mut self, lease: &mut Lease, tokens: usize) {
        self.cache.grow(lease, tokens).expect("the pool has room");
    }

    /// Runs the text's next `rows` after some `copies`, and returns their logits.
    pub fn feed(&mut self, lease: &mut Lease, rows: usize, copies: &[PageCopy]) -> Vec<f32> {
        let tokens = self.text[lease.token_count()..][..rows].to_vec();
        self.grow(lease, rows);
        let sequences = [sequence(0, Input::Tokens(&tokens), lease.table())];
        self.run(&Step::new(&sequences).with_copies(copies).with_readback(ALL_LOGITS)).values
    }

    /// The same, with checks of the logits, and then commits them.
    #[track_caller]
    pub fn advance(&mut self, lease: &mut Lease, rows: usize, copies: &[PageCopy]) {
        let (first, logits) = (lease.token_count(), self.feed(lease, rows, copies));
        self.assert_logits(first, &logits);
        let content = Content::new(&self.text[..first + rows], &[]);
        self.cache.commit(lease, content).expect("these tokens have run");
    }

    /// Checks the logits of the text from position `first` on.
    #[track_caller]
    pub fn assert_logits(&self, first: usize, logits: &[f32]) {
        let rows = self.logits.chunks(self.limits.vocabulary).skip(first);
        assert!(!logits.is_empty(), "logits are read back");
        for (actual, expected) in logits.chunks(self.limits.vocabulary).zip(rows) {
            self.assert_close(actual, expected);
        }
    }

    #[track_caller]
    pub fn assert_close(&self, actual: &[f32], expected: &[f32]) {
        assert_eq!(actual.len(), expected.len(), "the lengths of two results are equal");
        let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        assert!(error <= self.tolerance, "results are equal, but they differ by {error}");
    }
}

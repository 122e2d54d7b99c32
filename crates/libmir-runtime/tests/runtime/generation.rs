use std::collections::VecDeque;

use libmir_runtime::backend::{
    Executor, Input, Limits, MAX_STEPS_IN_FLIGHT, NO_TOKEN, Step, StepOutput,
};
use libmir_runtime::kv::PageAllocator;
use libmir_runtime::{Error, FinishReason, Generation, GenerationOptions, Result, SessionOptions};
use proptest::prelude::*;

const VOCABULARY: u32 = 23;
const CONTEXT: usize = 40;
const PAGES: usize = 10;

/// A model whose next token depends on every token before it, and on their order.
fn next_token(history: &[u32]) -> u32 {
    history.iter().fold(7, |hash, token| (hash * 31 + token) % 1009) % VOCABULARY
}

struct Toy {
    limits: Limits,
    history: Vec<u32>,
    unread: VecDeque<u32>,
    /// For each step that continued from a sampled token, whether that token was still unread.
    ran_ahead: Vec<bool>,
    /// The length at which the logits turn to NaN.
    breaks_at: usize,
}

impl Executor for Toy {
    type Error = Error;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        self.limits.check_step(step)?;
        assert!(self.unread.len() < MAX_STEPS_IN_FLIGHT);
        let sequence = step.sequences[0];
        assert_eq!(sequence.first_position(), self.history.len());
        match sequence.input {
            Input::Tokens(tokens) => self.history.extend(tokens),
            Input::Sampled => {
                self.ran_ahead.push(!self.unread.is_empty());
                self.history.push(next_token(&self.history));
            }
        }
        let broken = self.history.len() >= self.breaks_at;
        self.unread.push_back(if broken { NO_TOKEN } else { next_token(&self.history) });
        Ok(())
    }

    fn read(&mut self) -> Result<StepOutput> {
        let token = self.unread.pop_front().ok_or(Error::NothingToRead)?;
        let mut output = StepOutput::default();
        output.tokens.push(token);
        Ok(output)
    }

    fn copy_page(&mut self, _: u32, to: u32) -> Result<()> {
        self.limits.check_page(to)
    }
}

fn toy(max_rows: usize) -> (Toy, PageAllocator) {
    let options = SessionOptions::new().with_page_size(4).with_capacity(1, CONTEXT);
    let toy = Toy {
        limits: Limits::new(&options.with_max_rows(max_rows), VOCABULARY as usize, 8, 100).unwrap(),
        history: Vec::new(),
        unread: VecDeque::new(),
        ran_ahead: Vec::new(),
        breaks_at: usize::MAX,
    };
    (toy, PageAllocator::new(4, PAGES).unwrap())
}

fn plain_loop(prompt: &[u32], options: &GenerationOptions) -> (Vec<u32>, FinishReason) {
    let mut history = prompt.to_vec();
    let reason = loop {
        let token = next_token(&history);
        if options.stop_tokens.contains(&token) {
            break FinishReason::Stop(token);
        }
        history.push(token);
        if history.len() == prompt.len() + options.max_tokens {
            break FinishReason::Length;
        } else if history.len() > CONTEXT {
            break FinishReason::Context;
        }
    };
    (history.split_off(prompt.len()), reason)
}

proptest! {
    #[test]
    fn the_answer_is_that_of_a_plain_loop(
        prompt in prop::collection::vec(0..VOCABULARY, 1..=CONTEXT),
        max_rows in 1..50usize,
        max_tokens in 1..50usize,
        stop_tokens in prop::collection::vec(0..VOCABULARY, 0..3),
    ) {
        let (mut toy, mut pages) = toy(max_rows);
        let options = GenerationOptions::new(max_tokens).with_stop_tokens(stop_tokens);
        let (expected, reason) = plain_loop(&prompt, &options);

        let mut generation = Generation::new(&mut toy, &mut pages, &prompt, options)?;
        prop_assert_eq!(generation.by_ref().collect::<Result<Vec<_>>>()?, expected);
        prop_assert_eq!(generation.finish_reason(), Some(reason));
        prop_assert!(generation.next().is_none());
        drop(generation);
        prop_assert!(toy.unread.is_empty() && toy.ran_ahead.iter().all(|&ahead| ahead));
        prop_assert_eq!(pages.free_pages(), PAGES);
    }

    #[test]
    fn dropping_early_leaves_nothing_behind(taken in 0..10usize, max_rows in 1..5usize) {
        let (mut toy, mut pages) = toy(max_rows);
        let options = GenerationOptions::new(usize::MAX);
        let generation = Generation::new(&mut toy, &mut pages, &[1, 2, 3], options)?;
        prop_assert_eq!(generation.take(taken).count(), taken);
        prop_assert!(toy.unread.is_empty());
        prop_assert_eq!(pages.free_pages(), PAGES);
    }
}

#[test]
fn invalid_logits_end_the_answer_with_an_error() {
    let (mut toy, mut pages) = toy(8);
    toy.breaks_at = 3;
    let generation = Generation::new(&mut toy, &mut pages, &[1, 2], GenerationOptions::new(9));
    let items: Vec<_> = generation.unwrap().collect();
    assert_eq!(items, [Ok(next_token(&[1, 2])), Err(Error::InvalidLogits { tokens: 3 })]);
    assert!(toy.unread.is_empty());
    assert_eq!(pages.free_pages(), PAGES);
}

#[test]
fn a_request_that_cannot_run_is_refused_before_any_step() {
    let (mut toy, _) = toy(2);
    let mut refuse = |prompt: &[u32], max_tokens, page_size| {
        let mut pages = PageAllocator::new(page_size, 2).unwrap();
        let options = GenerationOptions::new(max_tokens);
        Generation::new(&mut toy, &mut pages, prompt, options).err().unwrap().to_string()
    };
    assert_eq!(refuse(&[], 1, 4), "the input has no tokens");
    assert_eq!(refuse(&[1; 41], 1, 4), "41 tokens do not fit in the context of 40");
    assert_eq!(refuse(&[1, 1, 23], 1, 4), "token 23 is outside the vocabulary of 23 tokens");
    assert_eq!(refuse(&[1], 0, 4), "max_tokens is 0, but must be at least 1");
    assert!(refuse(&[1], 9, 4).contains("3 more pages are needed, but 2 are free"));
    assert!(refuse(&[1], 1, 8).contains("page size is 8"));
    assert!(toy.history.is_empty());
}

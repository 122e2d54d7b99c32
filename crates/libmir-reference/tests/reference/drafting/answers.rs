//! Drafts change no answer, in a pool so small that requests are preempted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use libmir_models::Checkpoint;
use libmir_runtime::backend::{Bias, Executor, Penalties, Sampling};
use libmir_runtime::{
    Answer, AnswerCollector, Engine, EngineOptions, Event, RequestOptions, SessionOptions,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use super::oracle::{DRAFTERS, Oracle};

/// Starts a session of some back end.
pub trait Open<E>: Fn(&Checkpoint, SessionOptions) -> E {}

impl<E, F: Fn(&Checkpoint, SessionOptions) -> E> Open<E> for F {}

const CONTEXT: usize = 40;
const MAX_ROWS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Guesses {
    /// The model's drafter, or else lookup.
    Own,
    Right,
    Wrong,
}

#[derive(Clone, Debug)]
struct Request {
    prompt: Vec<u32>,
    seed: Option<u64>,
    is_penalized: bool,
    /// Whether its answer keeps to the two tokens of all prompts, which gives lookup much to find.
    repeats: bool,
    stops: Vec<u32>,
}

impl Request {
    fn options(&self, prompt: usize) -> RequestOptions {
        let penalties =
            Penalties::new(1.0, 0.0, if self.is_penalized { 0.5 } else { 0.0 }).unwrap();
        let options =
            RequestOptions::new().with_max_tokens(CONTEXT - prompt).with_penalties(penalties);
        let options = options.with_log_probabilities(2).with_stop_tokens(self.stops.clone());
        let favoured = [1, 2].into_iter().filter(|_| self.repeats);
        let options = options.with_biases(favoured.map(|token| Bias::new(token, 30.0)));
        self.seed.into_iter().fold(options, |options, seed| {
            options.with_sampling(Sampling::new(0.8, 40, 0.95, seed).unwrap())
        })
    }
}

fn requests() -> impl Strategy<Value = Vec<Request>> {
    let request =
        (vec(1..3u32, 1..14), any::<Option<u64>>(), any::<[bool; 2]>(), vec(0..64u32, 0..4));
    vec(
        request.prop_map(|(prompt, seed, [is_penalized, repeats], stops)| Request {
            prompt,
            seed,
            is_penalized,
            repeats,
            stops,
        }),
        4,
    )
}

fn plain(session: impl Executor, prompt: &[u32], request: &Request) -> Answer {
    let mut engine = Engine::new(session, EngineOptions::new().with_draft_length(0)).unwrap();
    engine.submit(prompt, request.options(prompt.len())).unwrap();
    engine.run().unwrap().remove(0)
}

/// The last request is a fork of the first. Returns the drafts, the accepted ones and the preemptions.
fn drive<E: Executor>(
    checkpoint: &Checkpoint,
    open: &impl Open<E>,
    guesses: Guesses,
    runner: &mut TestRunner,
) -> [u64; 3] {
    let case = (requests(), 1..=15usize, any::<bool>(), 1..4usize);
    let (requests, length, prefix_cache, fork_after) = case.new_tree(runner).unwrap().current();
    let tight =
        SessionOptions::new().with_page_size(4).with_max_sequences(4).with_deterministic(true);
    let tight = tight.with_max_context(CONTEXT).with_max_rows(MAX_ROWS);
    let pages = checkpoint.plan(&tight).unwrap().limits().pages_for(CONTEXT, MAX_ROWS);
    let [session, mut alone] = [0, 1].map(|_| open(checkpoint, tight.with_page_count(2 * pages)));
    let settings = EngineOptions::new().with_lookup(true).with_draft_length(length);
    let mut engine = Engine::new(session, settings.with_prefix_cache(prefix_cache)).unwrap();
    let mut prepare = |prompt: &[u32], request: &Request| {
        let (expected, options) =
            (plain(&mut alone, prompt, request), request.options(prompt.len()));
        let (whole, error) =
            ([prompt, &expected.tokens].concat(), u32::from(guesses == Guesses::Wrong));
        let drafter =
            move |all: &[u32], _| whole[all.len()..].iter().map(|it| it ^ error).collect();
        (if guesses == Guesses::Own { options } else { options.with_drafter(drafter) }, expected)
    };

    let mut waiting = BTreeMap::new();
    for request in &requests[..3] {
        let (options, expected) = prepare(&request.prompt, request);
        waiting.insert(engine.submit(request.prompt.clone(), options).unwrap(), expected);
    }
    let (first, mut tokens) = (*waiting.keys().next().unwrap(), requests[0].prompt.clone());
    let (mut collector, mut steps) = (AnswerCollector::new(), 0);
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            if let Event::Token { request, token, .. } = event {
                tokens.extend((request == first).then_some(token));
            }
            if let Some(answer) = collector.push(event) {
                let expected = waiting.remove(&answer.request).unwrap();
                assert_eq!(answer.tokens, expected.tokens);
                assert_eq!(answer.log_probabilities, expected.log_probabilities);
                assert_eq!(answer.outcome.unwrap(), expected.outcome.unwrap());
            }
        }
        steps += 1;
        if steps == fork_after && waiting.contains_key(&first) {
            let (options, expected) = prepare(&tokens, &requests[3]);
            waiting.insert(engine.fork(first, options).unwrap(), expected);
        }
    }
    let totals = engine.statistics();
    assert!(waiting.is_empty() && totals.free_pages == 2 * pages);
    [totals.drafts.iter().sum(), totals.accepted_drafts.iter().sum(), totals.preemptions]
}

fn totals<E: Executor>(
    checkpoints: &[Checkpoint],
    open: &impl Open<E>,
    guesses: Guesses,
) -> [u64; 3] {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(17), ..ProptestConfig::default() };
    let (mut runner, mut totals) = (TestRunner::new(config), [0; 3]);
    for (index, checkpoint) in checkpoints.iter().enumerate().cycle().take(2 * checkpoints.len()) {
        println!("model {index}");
        let counts = drive(checkpoint, open, guesses, &mut runner);
        totals = std::array::from_fn(|at| totals[at] + counts[at]);
    }
    println!("{totals:?}");
    totals
}

fn folders() -> [PathBuf; 4] {
    ["llama", "gemma4", "qwen3.5", "gemma4-layer-inputs"]
        .map(|name| Path::new("../../fixtures/models").join(name))
}

fn models() -> [Checkpoint; 4] {
    folders().map(|folder| Checkpoint::open(folder).unwrap())
}

pub fn every_drafter_with_weights_gives_the_plain_answers<E: Executor>(open: impl Open<E>) {
    let [drafts, _, preemptions] =
        totals(&DRAFTERS.map(|name| Oracle::open(name).checkpoint()), &open, Guesses::Own);
    assert!(drafts > 1000 && preemptions > 5);
}

pub fn lookup_and_a_second_model_give_the_plain_answers<E: Executor>(open: impl Open<E>) {
    assert!(totals(&models(), &open, Guesses::Own)[1] > 50);
    let twins =
        folders().map(|folder| Checkpoint::open(&folder).unwrap().with_drafter(folder).unwrap());
    assert!(totals(&twins, &open, Guesses::Own)[1] > 50);
}

#[allow(dead_code, reason = "the reference takes no drafter from elsewhere")]
pub fn a_sessions_drafter_gives_the_plain_answers<E: Executor>(open: impl Open<E>) {
    let [drafts, _, preemptions] = totals(&models(), &open, Guesses::Own);
    assert!(drafts > 100 && preemptions > 0);
}

pub fn drafts_that_are_always_right_or_always_wrong_give_the_plain_answers<E: Executor>(
    open: impl Open<E>,
) {
    let [drafts, accepted, _] = totals(&models(), &open, Guesses::Right);
    // A stop token ends its step.
    assert!(drafts > 100 && drafts - accepted <= 32);
    let [drafts, accepted, _] = totals(&models(), &open, Guesses::Wrong);
    assert!(drafts > 100 && accepted == 0);
}

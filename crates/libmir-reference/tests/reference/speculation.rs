//! Drafts change no answer, in a pool so small that requests are preempted.

use std::collections::BTreeMap;
use std::path::Path;

use libmir_models::Checkpoint;
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::backend::{Penalties, Sampling};
use libmir_runtime::{Answer, AnswerCollector, Engine, EngineOptions, Event, RequestOptions};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::drafters::{DRAFTERS, Oracle};
use crate::support::{MODELS, options, roomy_options};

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
    stops: Vec<u32>,
}

impl Request {
    fn options(&self, prompt: usize) -> RequestOptions {
        let penalties =
            Penalties::new(1.0, 0.0, if self.is_penalized { 0.5 } else { 0.0 }).unwrap();
        let options =
            RequestOptions::new().with_max_tokens(CONTEXT - prompt).with_penalties(penalties);
        let options = options.with_log_probabilities(2).with_stop_tokens(self.stops.clone());
        self.seed.into_iter().fold(options, |options, seed| {
            options.with_sampling(Sampling::new(0.8, 40, 0.95, seed).unwrap())
        })
    }
}

fn requests() -> impl Strategy<Value = Vec<Request>> {
    let request = (vec(1..3u32, 1..14), any::<Option<u64>>(), any::<bool>(), vec(0..64u32, 0..4));
    vec(
        request.prop_map(|(prompt, seed, is_penalized, stops)| Request {
            prompt,
            seed,
            is_penalized,
            stops,
        }),
        4,
    )
}

fn plain(model: &ReferenceModel, prompt: &[u32], request: &Request) -> Answer {
    let session = ReferenceSession::new(model, roomy_options()).unwrap();
    let mut engine = Engine::new(session, EngineOptions::new().with_draft_length(0)).unwrap();
    engine.submit(prompt, request.options(prompt.len())).unwrap();
    engine.run().unwrap().remove(0)
}

/// The last request is a fork of the first. Returns the drafts, the accepted ones and the preemptions.
fn drive(checkpoint: &Checkpoint, guesses: Guesses, runner: &mut TestRunner) -> [u64; 3] {
    let case = (requests(), 1..=15usize, any::<bool>(), 1..4usize);
    let (requests, length, prefix_cache, fork_after) = case.new_tree(runner).unwrap().current();
    let model = ReferenceModel::load(checkpoint, |_, _| {}).unwrap();
    let tight = options().with_max_context(CONTEXT).with_max_rows(MAX_ROWS);
    let pages = checkpoint.plan(&tight).unwrap().limits().pages_for(CONTEXT, MAX_ROWS);
    let session = ReferenceSession::new(&model, tight.with_page_count(2 * pages)).unwrap();
    let settings = EngineOptions::new().with_lookup(true).with_draft_length(length);
    let mut engine = Engine::new(session, settings.with_prefix_cache(prefix_cache)).unwrap();
    let prepare = |prompt: &[u32], request: &Request| {
        let (expected, options) = (plain(&model, prompt, request), request.options(prompt.len()));
        let (whole, error) =
            ([prompt, &expected.tokens].concat(), u32::from(guesses == Guesses::Wrong));
        let drafter =
            move |all: &[u32], _| whole[all.len()..].iter().map(|it| it ^ error).collect();
        (if guesses == Guesses::Own { options } else { options.with_drafter(drafter) }, expected)
    };

    let mut open = BTreeMap::new();
    for request in &requests[..3] {
        let (options, expected) = prepare(&request.prompt, request);
        open.insert(engine.submit(request.prompt.clone(), options).unwrap(), expected);
    }
    let (first, mut tokens) = (*open.keys().next().unwrap(), requests[0].prompt.clone());
    let (mut collector, mut steps) = (AnswerCollector::new(), 0);
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            if let Event::Token { request, token, .. } = event {
                tokens.extend((request == first).then_some(token));
            }
            if let Some(answer) = collector.push(event) {
                let expected = open.remove(&answer.request).unwrap();
                assert_eq!(answer.tokens, expected.tokens);
                assert_eq!(answer.log_probabilities, expected.log_probabilities);
                assert_eq!(answer.outcome.unwrap(), expected.outcome.unwrap());
            }
        }
        steps += 1;
        if steps == fork_after && open.contains_key(&first) {
            let (options, expected) = prepare(&tokens, &requests[3]);
            open.insert(engine.fork(first, options).unwrap(), expected);
        }
    }
    let totals = engine.statistics();
    assert!(open.is_empty() && totals.free_pages == 2 * pages);
    [totals.drafts.iter().sum(), totals.accepted_drafts.iter().sum(), totals.preemptions]
}

fn totals(checkpoints: &[Checkpoint], guesses: Guesses) -> [u64; 3] {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(17), ..ProptestConfig::default() };
    let (mut runner, mut totals) = (TestRunner::new(config), [0; 3]);
    for (index, checkpoint) in checkpoints.iter().enumerate().cycle().take(2 * checkpoints.len()) {
        println!("model {index}");
        let counts = drive(checkpoint, guesses, &mut runner);
        totals = std::array::from_fn(|at| totals[at] + counts[at]);
    }
    println!("{totals:?}");
    totals
}

fn models() -> [Checkpoint; 3] {
    ["llama", "gemma4", "qwen3.5"]
        .map(|name| Checkpoint::open(Path::new(MODELS).join(name)).unwrap())
}

#[test]
fn every_drafter_with_weights_gives_the_plain_answers() {
    let [drafts, _, preemptions] =
        totals(&DRAFTERS.map(|name| Oracle::open(name).checkpoint()), Guesses::Own);
    assert!(drafts > 1000 && preemptions > 5);
}

#[test]
fn lookup_and_a_second_model_give_the_plain_answers() {
    assert!(totals(&models(), Guesses::Own)[1] > 0);
    let twins = ["llama", "gemma4", "qwen3.5"].map(|name| Path::new(MODELS).join(name));
    let twins =
        twins.map(|folder| Checkpoint::open(&folder).unwrap().with_drafter(folder).unwrap());
    assert!(totals(&twins, Guesses::Own)[1] > 50);
}

#[test]
fn drafts_that_are_always_right_or_always_wrong_give_the_plain_answers() {
    let [drafts, accepted, _] = totals(&models(), Guesses::Right);
    // A stop token ends its step.
    assert!(drafts > 100 && drafts - accepted <= 24);
    let [drafts, accepted, _] = totals(&models(), Guesses::Wrong);
    assert!(drafts > 100 && accepted == 0);
}

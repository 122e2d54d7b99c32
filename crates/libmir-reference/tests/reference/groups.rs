//! Random arrivals, forks, drafts and cancellations on real layers that keep windows or states, in a tiny pool.

use std::collections::BTreeMap;

use libmir_models::Checkpoint;
use libmir_reference::{ReferenceModel, ReferenceSession, log_probabilities};
use libmir_runtime::backend::{Executor, Input, Positions};
use libmir_runtime::{
    Answer, AnswerCollector, Engine, EngineOptions, Event, RequestId, RequestOptions, Statistics,
};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};
use proptest::{collection, strategy::ValueTree};
use serde_json::json;

use crate::support::{ALL_LOGITS, Fixture, options, roomy_options, run, sequence};

const CONTEXT: usize = 40;
const MAX_ROWS: usize = 7;

#[derive(Clone, Debug)]
enum Action {
    /// So many tokens of the text that all have in common, and then these.
    Submit(usize, Vec<u32>, Kind),
    Fork(Index, Kind),
    Cancel(Index),
    Step,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    ReportsLogits,
    /// Guesses that the last token repeats, which random weights make true at times.
    Drafts,
}

impl Kind {
    fn options(self, prompt: usize) -> RequestOptions {
        let options = RequestOptions::new().with_log_probabilities(4);
        let options = options.with_max_tokens(9.min(CONTEXT + 1 - prompt));
        match self {
            Self::ReportsLogits => options.with_logits(Positions::Last),
            Self::Drafts => options.with_drafter(|all: &[u32], _| vec![all[all.len() - 1]; 5]),
        }
    }
}

fn action() -> impl Strategy<Value = Action> {
    let kind = || prop_oneof![Just(Kind::ReportsLogits), Just(Kind::Drafts)];
    prop_oneof![
        4 => (1..22usize, collection::vec(0..3u32, 0..3), kind())
            .prop_map(|(common, own, kind)| Action::Submit(common, own, kind)),
        2 => (any::<Index>(), kind()).prop_map(|(index, kind)| Action::Fork(index, kind)),
        1 => any::<Index>().prop_map(Action::Cancel),
        12 => Just(Action::Step),
    ]
}

struct Client {
    engine: Engine<ReferenceSession>,
    fresh: ReferenceSession,
    collector: AnswerCollector,
    /// Each request's prompt, with the tokens reported so far.
    tokens: BTreeMap<RequestId, Vec<u32>>,
    open: Vec<RequestId>,
    accepted_drafts: usize,
}

impl Client {
    fn act(&mut self, action: Action, text: &[u32]) {
        let (request, tokens) = match action {
            Action::Submit(common, own, kind) => {
                let tokens = [&text[..common], &own].concat();
                (self.engine.submit(tokens.clone(), kind.options(tokens.len())), tokens)
            }
            Action::Fork(index, kind) if !self.open.is_empty() => {
                let source = *index.get(&self.open);
                let tokens = self.tokens[&source].clone();
                (self.engine.fork(source, kind.options(tokens.len())), tokens)
            }
            Action::Cancel(index) if !self.open.is_empty() => {
                return self.engine.cancel(self.open.remove(index.index(self.open.len()))).unwrap();
            }
            _ => return self.step(),
        };
        let request = request.unwrap();
        self.open.push(request);
        self.tokens.insert(request, tokens);
    }

    fn step(&mut self) {
        for event in self.engine.step().unwrap() {
            if let Event::Token { request, token, .. } = event {
                self.tokens.get_mut(&request).unwrap().push(token);
            }
            if let Some(answer) = self.collector.push(event) {
                self.open.retain(|&request| request != answer.request);
                self.check(answer);
            }
        }
    }

    /// A fresh run takes all tokens in one step.
    fn check(&mut self, answer: Answer) {
        answer.outcome.unwrap();
        self.accepted_drafts += answer.usage.accepted_drafts;
        let tokens = self.tokens.remove(&answer.request).unwrap();
        let mut cache = self.fresh.limits().cache_manager().unwrap();
        let mut lease = cache.start();
        cache.grow(&mut lease, tokens.len()).unwrap();
        let whole = [sequence(0, Input::Tokens(&tokens), lease.table())];
        let logits = run(&mut self.fresh, &whole, ALL_LOGITS).values;
        let vocabulary = logits.len() / tokens.len();
        let logits = &logits[(answer.usage.prompt_tokens - 1) * vocabulary..];

        assert!(logits.starts_with(&answer.report.logits));
        let rows = logits.chunks(vocabulary).zip(&answer.tokens);
        let expected = rows.map(|(row, &token)| log_probabilities(row, token, 4).unwrap());
        assert_eq!(answer.log_probabilities, expected.collect::<Vec<_>>());
    }
}

/// Returns what the engine has counted, and the drafts that it accepted.
fn drive(
    model: &ReferenceModel,
    (page_count, prefix_cache): (usize, bool),
    text: &[u32],
    runner: &mut TestRunner,
) -> (Statistics, usize) {
    let actions = collection::vec(action(), 100).new_tree(runner).unwrap().current();
    let tight = options().with_max_context(CONTEXT).with_max_rows(MAX_ROWS);
    let session = ReferenceSession::new(model, tight.with_page_count(page_count)).unwrap();
    let mut client = Client {
        engine: Engine::new(session, EngineOptions::new().with_prefix_cache(prefix_cache)).unwrap(),
        fresh: ReferenceSession::new(model, roomy_options()).unwrap(),
        collector: AnswerCollector::new(),
        tokens: BTreeMap::new(),
        open: Vec::new(),
        accepted_drafts: 0,
    };
    actions.into_iter().for_each(|action| client.act(action, text));
    while !client.engine.is_idle() {
        client.step();
    }
    let statistics = client.engine.statistics();
    assert!(client.tokens.is_empty() && statistics.free_pages == page_count);
    (statistics, client.accepted_drafts)
}

fn runner() -> TestRunner {
    TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })
}

#[test]
fn logits_equal_a_fresh_runs_under_windows_shorter_than_a_page_and_longer_than_a_chunk() {
    let mut runner = runner();
    let (mut hits, mut preemptions, mut accepted) = (0, 0, 0);
    for fixture in ["gemma4", "gemma4-shared-kv", "gpt-oss"].map(Fixture::open) {
        for window in [2, 5, MAX_ROWS + 4] {
            let checkpoint = fixture.resized(json!({ "sliding_window": window }));
            let model = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
            let (statistics, drafts) = drive(&model, (11, true), &fixture.tokens, &mut runner);
            hits += statistics.prefix_hits;
            preemptions += statistics.preemptions;
            accepted += drafts;
        }
    }
    assert!(hits > 20 && preemptions > 5 && accepted > 0, "{hits}, {preemptions}, {accepted}");
}

#[test]
fn logits_equal_a_fresh_runs_in_pools_that_hold_one_to_five_states() {
    let Fixture { folder, tokens, .. } = Fixture::open("qwen3.5");
    let checkpoint = Checkpoint::open(folder).unwrap();
    let model = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
    let pages = checkpoint.plan(&options()).unwrap().limits().pages_for(CONTEXT, MAX_ROWS);
    let (mut runner, mut hits, mut preemptions) = (runner(), 0, 0);
    // With the prefix cache, the room that is kept for a snapshot prevents preemption.
    for pool in [
        (pages, true),
        (2 * pages - 12, false),
        (3 * pages - 22, false),
        (3 * pages, true),
        (5 * pages, true),
    ] {
        let (statistics, _) = drive(&model, pool, &tokens, &mut runner);
        hits += statistics.prefix_hits;
        preemptions += statistics.preemptions;
    }
    assert!(hits > 5 && preemptions > 0, "{hits}, {preemptions}");
}

//! Random arrivals, cancellations, forks and drafts on a tiny pool of any groups, against a plain loop.

use std::collections::BTreeMap;

use libmir_runtime::backend::{
    EmbeddingSpan, Executor, NO_TOKEN, Penalties, Sampling, SamplingLogits, TokenMask,
};
use libmir_runtime::kv::{CacheGroups, Retention};
use libmir_runtime::{
    Answer, AnswerCollector, CallbackError, Constraint, Engine, EngineOptions, Error, Event,
    FinishReason, Prompt, RequestId, RequestOptions,
};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use proptest::{collection, option};

use super::toy::{CONTEXT, Choice, PAGE_SIZE, POISON, Toy, embed, favour, guesses, span};

/// Allows only tokens whose parity differs from the last one's.
struct Alternating(TokenMask);

impl Alternating {
    fn after(token: u32) -> TokenMask {
        TokenMask::from_words(vec![0xaaaa_aaaa >> (token % 2)], POISON as usize).unwrap()
    }
}

impl Constraint for Alternating {
    fn allowed(&self) -> &TokenMask {
        &self.0
    }

    fn advance(&mut self, token: u32) -> Result<(), CallbackError> {
        self.0 = Self::after(token);
        Ok(())
    }

    fn look_ahead(&mut self, drafts: &[u32]) -> Option<Vec<TokenMask>> {
        let mut mask = self.0.clone();
        let step = |&token: &u32| {
            let is_allowed = std::mem::replace(&mut mask, Self::after(token)).allows(token);
            is_allowed.then(|| mask.clone())
        };
        Some(drafts.iter().map_while(step).collect())
    }
}

#[derive(Clone, Debug)]
struct Settings {
    max_tokens: Option<usize>,
    sampling: Option<Sampling>,
    penalties: Option<Penalties>,
    stop_token: Option<u32>,
    alternates: bool,
    /// The favour of token 0, which gives lookup much to find.
    eighths: Option<u8>,
    /// How often its drafts are right, and how many it makes.
    drafts: Option<(u32, usize)>,
}

impl Settings {
    fn options(&self, prompt: &[u32]) -> RequestOptions {
        let mut options = RequestOptions::new()
            .with_log_probabilities(0)
            .with_biases(self.eighths.map(favour))
            .with_penalties(self.penalties.unwrap_or_default())
            .with_stop_tokens(self.stop_token.as_slice());
        (options.max_tokens, options.sampling) = (self.max_tokens, self.sampling);
        if let Some((right, count)) = self.drafts {
            options = options.with_drafter(move |tokens: &[u32], _| guesses(tokens, count, right));
        }
        let mask = Alternating::after(prompt[prompt.len() - 1]);
        if self.alternates { options.with_constraint(Alternating(mask)) } else { options }
    }

    /// The answer where `room` tokens fit. There is no reason if the logits turn to NaN.
    fn alone(
        &self,
        prompt: &[u32],
        spans: &[EmbeddingSpan],
        room: usize,
    ) -> (Vec<u32>, Option<FinishReason>) {
        let mut history = prompt.to_vec();
        let reason = loop {
            let choice = Choice {
                sampling: self.sampling.map_or(SamplingLogits::None, Into::into),
                penalties: self.penalties.map(|penalties| (penalties, prompt.len())),
                allowed: self.alternates.then(|| Alternating::after(history[history.len() - 1])),
                eighths: self.eighths.unwrap_or(0),
            };
            let mut embedded = history.clone();
            embed(&mut embedded, 0, spans);
            match choice.after(&embedded) {
                NO_TOKEN => break None,
                token if Some(token) == self.stop_token => break Some(FinishReason::Stop(token)),
                token => history.push(token),
            }
            if Some(history.len() - prompt.len()) == self.max_tokens {
                break Some(FinishReason::Length);
            } else if history.len() > room {
                break Some(FinishReason::Context);
            }
        };
        (history.split_off(prompt.len()), reason)
    }
}

#[derive(Clone, Debug)]
enum Action {
    Submit(Prompt, Settings),
    Fork(Index, Settings),
    Cancel(Index),
    Step,
}

prop_compose! {
    fn settings()(
        max_tokens in option::weighted(0.9, 1..20usize),
        seed in option::of(any::<u64>()),
        is_penalized: bool,
        stop_token in option::weighted(0.3, 0..POISON),
        alternates in prop::bool::weighted(0.2),
        eighths in option::weighted(0.3, 6..=8u8),
        drafts in option::weighted(0.3, (0..5u32, 0..8usize)),
    ) -> Settings {
        let sampling = seed.map(|seed| Sampling::new(1.0, 0, 1.0, seed).unwrap());
        let penalties = is_penalized.then(|| Penalties::new(2.0, 0.0, 0.0).unwrap());
        Settings { max_tokens, sampling, penalties, stop_token, alternates, eighths, drafts }
    }
}

prop_compose! {
    /// Mostly one token and a few kinds of span, so that prompts often begin alike.
    fn prompt()(
        tokens in collection::vec(prop_oneof![80 => Just(0), 19 => 0..POISON, 1 => Just(POISON)], 1..20),
        spans in collection::vec((0..2usize, 0..3usize, 0..2u32, prop::bool::weighted(0.9)), 0..3),
        branch_point in option::of(0..24usize),
    ) -> Prompt {
        let (mut prompt, mut end) = (Prompt::from(tokens), 0);
        prompt.branch_points.extend(branch_point);
        for (gap, size, picture, is_two_way) in spans {
            let start = end + 3 * gap;
            end = start + [1, 4, 6][size];
            if end <= prompt.tokens.len() {
                prompt = prompt.with_span(span(start..end, picture).with_two_way(is_two_way));
            }
        }
        prompt
    }
}

/// Windows are shorter than a page, or longer than a chunk.
fn groups() -> impl Strategy<Value = CacheGroups> {
    let retention =
        prop_oneof![3 => (1..30usize).prop_map(Retention::Window), 1 => Just(Retention::State)];
    let add = |all: CacheGroups, (retention, width)| all.with(retention, width).unwrap();
    collection::vec((retention, 1..4usize), 0..3)
        .prop_map(move |groups| groups.into_iter().fold(CacheGroups::new(), add))
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => (prompt(), settings()).prop_map(|(p, s)| Action::Submit(p, s)),
        2 => (any::<Index>(), settings()).prop_map(|(index, s)| Action::Fork(index, s)),
        1 => any::<Index>().prop_map(Action::Cancel),
        10 => Just(Action::Step),
    ]
}

fn longest_span(spans: &[EmbeddingSpan]) -> usize {
    spans.iter().map(|span| span.positions().len()).fold(1, usize::max)
}

struct Live {
    /// The prompt, and the tokens reported so far.
    tokens: Vec<u32>,
    spans: Vec<EmbeddingSpan>,
    prompt_length: usize,
    settings: Settings,
    is_cancelled: bool,
}

struct Client {
    engine: Engine<Toy>,
    page_count: usize,
    live: BTreeMap<RequestId, Live>,
    collector: AnswerCollector,
}

impl Client {
    fn act(&mut self, action: Action) {
        let open: Vec<_> =
            self.live.iter().filter(|(_, live)| !live.is_cancelled).map(|(&id, _)| id).collect();
        match action {
            Action::Submit(prompt, settings) => {
                let id = self.engine.submit(prompt.clone(), settings.options(&prompt.tokens));
                self.track(id, prompt, settings);
            }
            Action::Fork(index, settings) if !open.is_empty() => {
                let source = *index.get(&open);
                let mut prompt = Prompt::from(self.live[&source].tokens.clone());
                prompt.spans = self.live[&source].spans.clone();
                let id = self.engine.fork(source, settings.options(&prompt.tokens));
                self.track(id, prompt, settings);
            }
            Action::Cancel(index) if !open.is_empty() => {
                let id = *index.get(&open);
                self.engine.cancel(id).unwrap();
                self.live.get_mut(&id).unwrap().is_cancelled = true;
            }
            _ => self.step(),
        }
        let held = self.page_count - self.engine.statistics().free_pages;
        let toy = self.engine.executor();
        assert!(held * toy.limits().groups.page_blocks() >= toy.busy_pages().len());
    }

    fn track(&mut self, id: Result<RequestId, Error>, prompt: Prompt, settings: Settings) {
        let Prompt { tokens, spans, .. } = prompt;
        let spans_fit = longest_span(&spans) <= self.engine.executor().limits().max_rows;
        let longest = (tokens.len() + settings.max_tokens.unwrap_or(1) - 1).min(CONTEXT);
        assert_eq!(id.is_ok(), spans_fit && longest <= self.room(&spans), "{id:?}");
        let live =
            Live { prompt_length: tokens.len(), tokens, spans, settings, is_cancelled: false };
        self.live.extend(id.ok().map(|id| (id, live)));
    }

    /// The longest sequence with these spans that fits.
    fn room(&self, spans: &[EmbeddingSpan]) -> usize {
        let limits = self.engine.executor().limits();
        let room = limits.longest_sequence(longest_span(spans));
        assert!(limits.groups.has_state() || room >= CONTEXT.min(self.page_count * PAGE_SIZE));
        room
    }

    fn step(&mut self) {
        for event in self.engine.step().unwrap() {
            let live = self.live.get_mut(&event.request()).expect("no event follows the end");
            if let Event::Token { token, .. } = event {
                assert!(!live.is_cancelled);
                live.tokens.push(token);
            }
            if let Some(answer) = self.collector.push(event) {
                self.check(&answer);
            }
        }
    }

    fn check(&mut self, answer: &Answer) {
        let live = self.live.remove(&answer.request).unwrap();
        let prompt = &live.tokens[..live.prompt_length];
        let (tokens, reason) = live.settings.alone(prompt, &live.spans, self.room(&live.spans));
        match answer.outcome {
            Ok(FinishReason::Cancelled) => assert!(tokens.starts_with(&answer.tokens)),
            Ok(actual) => assert_eq!((&answer.tokens, Some(actual)), (&tokens, reason)),
            Err(Error::InvalidLogits { .. }) => {
                assert_eq!((&answer.tokens, None), (&tokens, reason))
            }
            Err(ref error) => panic!("{error}"),
        }
        assert_eq!(live.is_cancelled, answer.outcome == Ok(FinishReason::Cancelled));

        let lengths = answer.log_probabilities.iter().map(|figures| -figures.chosen as usize);
        assert!(lengths.eq(prompt.len()..live.tokens.len()));
        assert_eq!(answer.usage.prompt_tokens, prompt.len());
        assert_eq!(answer.usage.generated_tokens, answer.tokens.len());
        assert!(answer.usage.cached_tokens < prompt.len());
        assert!(answer.usage.accepted_drafts <= answer.usage.drafts);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(5),
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_ends_as_it_would_alone_and_no_page_is_lost(
        page_count in 1..20usize,
        max_sequences in 1..7usize,
        max_rows in 1..24usize,
        prefix_cache in prop::bool::weighted(0.7),
        takes_late_masks in prop::bool::weighted(0.7),
        own_drafter in option::of(0..5u32),
        lookup: bool,
        toy_looks_up: bool,
        draft_length in option::of(0..7usize),
        groups in groups(),
        actions in collection::vec(action(), 1..60),
    ) {
        let mut options = EngineOptions::new().with_prefix_cache(prefix_cache).with_lookup(lookup);
        options.draft_length = draft_length;
        let toy = Toy::new(page_count, max_sequences, max_rows).with_groups(groups);
        let toy = if toy_looks_up { toy.with_lookup() } else { toy };
        let toy = own_drafter.into_iter().fold(toy, Toy::with_drafter);
        let engine = Engine::new(toy.with_late_masks(takes_late_masks), options)?;
        let (live, collector) = Default::default();
        let mut client = Client { engine, page_count, live, collector };
        actions.into_iter().for_each(|action| client.act(action));

        // The oldest request gains a token in every step.
        for _ in 0..client.live.len() * (CONTEXT + 2) + 2 {
            client.act(Action::Step);
        }
        let statistics = client.engine.statistics();
        prop_assert!(client.live.is_empty() && client.engine.is_idle());
        prop_assert_eq!(client.engine.executor().unread(), 0);
        prop_assert_eq!(statistics.free_pages, page_count);
        prop_assert!(prefix_cache || statistics.cached_pages == 0);
    }
}

//! The engine on a GPU session, against the reference.

use std::path::Path;

use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, LogProbabilities, MAX_CANDIDATES, Penalties, Positions, Readback,
    SamplingLogits, SequenceStep, Step, TokenMask,
};
use libmir_cuda::libmir_runtime::{
    Answer, AnswerCollector, Engine, EngineOptions, Error, Event, FinishReason, RequestOptions,
    SessionOptions, Uuid,
};
use libmir_cuda::{CudaBackend, CudaModelSession};
use libmir_reference::{ReferenceModel, ReferenceSession, adjust_logits, best_candidates};

use crate::support::{Fixture, backends, options, relative_error, table};

const NEW_TOKENS: usize = 12;

fn engine(
    fixture: &Fixture,
    backend: &CudaBackend,
    options: SessionOptions,
) -> Engine<CudaModelSession> {
    Engine::new(fixture.session(backend, options), EngineOptions::new()).unwrap()
}

/// Greedy, with the log-probability of every token of a fixture's vocabulary.
fn request(penalties: Penalties) -> RequestOptions {
    let options = RequestOptions::new().with_max_tokens(NEW_TOKENS).with_penalties(penalties);
    options.with_log_probabilities(MAX_CANDIDATES)
}

/// Strong enough that a wrong history changes the best token.
fn strong_penalties() -> Penalties {
    Penalties::new(1.5, 2.0, 1.0).unwrap()
}

/// The logits that gave these log-probabilities, if they have the same mean as `like`.
fn logits_of(scores: &LogProbabilities, like: &[f32]) -> Vec<f32> {
    assert_eq!(scores.top.len(), like.len());
    let sum: f32 = scores.top.iter().map(|entry| entry.log_probability).sum();
    let shift = (like.iter().sum::<f32>() - sum) / like.len() as f32;
    let mut logits = vec![f32::NAN; like.len()];
    for entry in &scores.top {
        logits[entry.token as usize] = entry.log_probability + shift;
    }
    logits
}

/// Rounding may rightly part two greedy answers at a near tie, so the reference follows the answer's
/// tokens. Each must be the best of the GPU's logits under the host's penalties, but for rounding.
#[track_caller]
fn assert_answer(fixture: &Fixture, prompt: &[u32], penalties: Penalties, answer: &Answer) {
    assert_eq!((&answer.outcome, answer.tokens.len()), (&Ok(FinishReason::Length), NEW_TOKENS));
    let tokens = [prompt, &answer.tokens].concat();
    let expected = reference_logits(fixture, &tokens);
    let rows = expected.chunks(fixture.vocabulary()).skip(prompt.len() - 1);
    for ((row, scores), length) in rows.zip(&answer.log_probabilities).zip(prompt.len()..) {
        let mut logits = logits_of(scores, row);
        let error = relative_error(&logits, row);
        assert!(error <= fixture.tolerance(), "{:?} is off by {error} at {length}", fixture.folder);

        let size = row.iter().fold(0.0, |size, logit| logit.abs().max(size));
        adjust_logits(&mut logits, penalties, &[], &tokens[..length], prompt.len());
        let shortfall = best_candidates(&logits, 1)[0].logit - logits[tokens[length] as usize];
        assert!(shortfall <= size / 128.0, "token {length} is {shortfall} short of the best");
    }
}

fn reference_logits(fixture: &Fixture, tokens: &[u32]) -> Vec<f32> {
    let model = ReferenceModel::load(&fixture.checkpoint, |_, _| {}).unwrap();
    let mut session = ReferenceSession::new(&model, options(1)).unwrap();
    let (input, table) = (Input::Tokens(tokens), table(0, tokens.len()));
    let sequences = [SequenceStep::new(Uuid::nil(), input, &table, SamplingLogits::Full)];
    session
        .enqueue(&Step::new(&sequences).with_readback(Readback::Logits(Positions::All)))
        .unwrap();
    session.read().unwrap().values
}

fn answers(session: impl Executor, prompts: &[&[u32]]) -> Vec<Answer> {
    let mut engine = Engine::new(session, EngineOptions::new()).unwrap();
    for &prompt in prompts {
        engine.submit(prompt, request(Penalties::default())).unwrap();
    }
    engine.run().unwrap()
}

fn reference_answers(
    fixture: &Fixture,
    options: SessionOptions,
    prompts: &[&[u32]],
) -> Vec<Answer> {
    let model = ReferenceModel::load(&fixture.checkpoint, |_, _| {}).unwrap();
    answers(ReferenceSession::new(&model, options).unwrap(), prompts)
}

/// The fixture `llama`, with NaN in the embedding of `token`.
fn poisoned(token: u32, folder: &Path) -> Fixture {
    let fixture = Fixture::open("llama");
    let row_bytes = fixture.checkpoint.spec().hidden_size * 2;
    fixture.edited(folder, |name, bytes| {
        if name == "model.embed_tokens.weight" {
            bytes[token as usize * row_bytes..][..2].fill(0xff);
        }
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_reference_engine_gives_the_same_answers() {
    for fixture in ["llama", "gemma3", "awq-4bit"].map(Fixture::open) {
        let prompts = [1, 5, 9, 14, 20, 27].map(|length| &fixture.tokens[..length]);
        let options = options(4).with_max_rows(16);
        let expected = reference_answers(&fixture, options, &prompts);
        for backend in backends() {
            let (actual, mut compared) = (answers(fixture.session(&backend, options), &prompts), 0);
            for ((actual, expected), prompt) in actual.iter().zip(&expected).zip(prompts) {
                assert_answer(&fixture, prompt, Penalties::default(), actual);
                let is_clear = |scores: &&LogProbabilities| {
                    scores.chosen - scores.top[1].log_probability > 0.15
                };
                let clear = expected.log_probabilities.iter().take_while(is_clear).count();
                assert_eq!(actual.tokens[..clear], expected.tokens[..clear]);
                compared += clear;
            }
            assert!(compared > 0);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn requests_arrive_share_prefixes_and_are_preempted_in_a_small_pool() {
    let fixture = Fixture::open("llama");
    let cases: Vec<_> = (0..24)
        .map(|index| {
            let penalties = if index % 2 == 0 { strong_penalties() } else { Penalties::default() };
            (&fixture.tokens[index % 3..][..3 + index * 7 % 20], penalties)
        })
        .collect();
    for backend in backends() {
        let mut engine =
            engine(&fixture, &backend, options(8).with_page_count(24).with_max_rows(13));
        let (mut collector, mut answers) = (AnswerCollector::new(), Vec::new());
        let mut arrivals = cases.iter();
        while answers.len() < cases.len() {
            if let Some(&(prompt, penalties)) = arrivals.next() {
                engine.submit(prompt, request(penalties)).unwrap();
            }
            let events = engine.step().unwrap();
            answers.extend(events.into_iter().filter_map(|event| collector.push(event)));
        }
        answers.sort_by_key(|answer| answer.request);
        for (answer, &(prompt, penalties)) in answers.iter().zip(&cases) {
            assert_answer(&fixture, prompt, penalties, answer);
        }

        assert_eq!(engine.run().unwrap(), []);
        let statistics = engine.statistics();
        assert!(statistics.preemptions > 0 && statistics.prefix_hits > 0, "{statistics:?}");
        assert_eq!(statistics.free_pages, 24);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn forks_and_prefix_hits_inherit_the_history_that_penalties_read() {
    let fixture = Fixture::open("llama");
    // This leaves little but the tokens that the sequence does not hold yet.
    let (prompt, penalties) = (&fixture.tokens[..26], Penalties::new(50.0, 2.0, 0.0).unwrap());
    for backend in backends() {
        let mut engine = engine(&fixture, &backend, options(4));
        // The source's own steps launch no kernel for penalties.
        let source = engine.submit(prompt, RequestOptions::new().with_max_tokens(30)).unwrap();
        let mut forked = prompt.to_vec();
        while forked.len() < prompt.len() + 5 {
            for event in engine.step().unwrap() {
                if let Event::Token { token, .. } = event {
                    forked.push(token);
                }
            }
        }
        engine.fork(source, request(penalties)).unwrap();
        engine.submit(prompt, request(penalties)).unwrap();

        let answers = engine.run().unwrap();
        for (answer, prompt) in answers[1..].iter().zip([&forked[..], prompt]) {
            assert!(answer.usage.cached_tokens >= 24, "{:?}", answer.usage);
            assert_answer(&fixture, prompt, penalties, answer);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn with_a_sliding_window_a_prefix_hit_matches_a_cold_run() {
    // Its window is 17 tokens.
    let fixture = Fixture::open("qwen3-sliding");
    let cached = &fixture.tokens[..30];
    let branch = [&cached[..22], &cached[..5]].concat();
    for backend in backends() {
        let run = |engine: &mut Engine<_>, prompt: &[u32]| {
            engine.submit(prompt, request(Penalties::default())).unwrap();
            engine.run().unwrap().remove(0)
        };
        let options = options(1).with_deterministic(true);
        let mut warm = engine(&fixture, &backend, options);
        run(&mut warm, cached);
        for prompt in [cached, &branch, &cached[..10]] {
            let (hit, cold) =
                (run(&mut warm, prompt), run(&mut engine(&fixture, &backend, options), prompt));
            assert!(hit.usage.cached_tokens >= 8 && cold.usage.cached_tokens == 0);
            assert_answer(&fixture, prompt, Penalties::default(), &hit);
            assert!(hit.log_probabilities == cold.log_probabilities, "{} tokens", prompt.len());
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_request_whose_logits_go_nan_fails_alone_and_its_pages_are_reused() {
    let (sound, folder) = (Fixture::open("llama"), tempfile::tempdir().unwrap());
    let prompt = &sound.tokens[..9];
    let prompts = [prompt, &prompt[1..], &prompt[3..]];
    let expected = reference_answers(&sound, options(3), &prompts);
    let is_unused = |token: &u32| {
        !prompt.contains(token) && expected.iter().all(|answer| !answer.tokens.contains(token))
    };
    let poison = (0..u32::MAX).find(is_unused).unwrap();
    let poisoned = poisoned(poison, folder.path());
    let mut only_poison = TokenMask::none(sound.vocabulary());
    only_poison.allow(poison);
    for backend in backends() {
        let mut engine = engine(&poisoned, &backend, options(3).with_page_count(13));
        let plain = || request(Penalties::default());
        engine.submit([&prompt[..6], &[poison; 9]].concat(), plain()).unwrap();
        engine.submit(&prompt[2..], plain().with_constraint(only_poison.clone())).unwrap();
        for prompt in prompts {
            engine.submit(prompt, plain()).unwrap();
        }

        let answers = engine.run().unwrap();
        for (answer, tokens) in answers.iter().zip([&[][..], &[poison]]) {
            assert!(matches!(answer.outcome, Err(Error::InvalidLogits { .. })), "{answer:?}");
            assert_eq!(answer.tokens, tokens);
        }
        for (answer, prompt) in answers[2..].iter().zip(prompts) {
            assert_answer(&sound, prompt, Penalties::default(), answer);
        }
    }
}

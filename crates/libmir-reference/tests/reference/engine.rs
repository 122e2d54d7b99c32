//! The engine on real models. Equal log-probabilities stand for logits that are equal to the bit.

use libmir_models::{Checkpoint, bf16};
use libmir_reference::{adjust_logits, apply_mask, choose_token, log_probabilities};
use libmir_runtime::{
    Answer, Engine, EngineOptions, Error, FinishReason, RequestOptions, SessionOptions,
    backend::{Executor, LogProbabilities, Penalties, Sampling, TokenMask},
};

use crate::support::{Fixture, PAGE_SIZE, logits_in_chunks, options, session};

fn engine(name: &str, options: SessionOptions) -> Engine<libmir_reference::ReferenceSession> {
    let checkpoint = Checkpoint::open(Fixture::open(name).folder).unwrap();
    let session = session(&checkpoint, options.with_deterministic(true));
    Engine::new(session, EngineOptions::new()).unwrap()
}

fn sampling(seed: u64) -> Sampling {
    Sampling::new(1.5, 40, 0.95, seed).unwrap().with_min_p(0.01).unwrap()
}

fn penalties() -> Penalties {
    Penalties::new(1.5, 0.5, 0.25).unwrap()
}

/// An odd seed samples with penalties, and an even one is greedy.
fn request(seed: u64) -> RequestOptions {
    let greedy = RequestOptions::new().with_max_tokens(14).with_log_probabilities(8);
    match seed % 2 {
        0 => greedy,
        _ => greedy.with_sampling(sampling(seed)).with_penalties(penalties()),
    }
}

fn output(answer: &Answer) -> (Vec<u32>, Vec<LogProbabilities>) {
    assert_eq!(answer.outcome, Ok(FinishReason::Length));
    (answer.tokens.clone(), answer.log_probabilities.clone())
}

fn alone(name: &str, prompt: &[u32], seed: u64) -> (Vec<u32>, Vec<LogProbabilities>) {
    let mut engine = engine(name, options());
    engine.submit(prompt, request(seed)).unwrap();
    output(&engine.run().unwrap()[0])
}

#[test]
fn an_answer_follows_the_host_rules() {
    let Fixture { folder, tokens, .. } = Fixture::open("llama");
    let mask = TokenMask::from_words(vec![0x5555_5555; 4], 128).unwrap();
    for seed in 0..2 {
        let mut engine = engine("llama", options());
        let options = request(1).with_sampling(sampling(seed)).with_max_tokens(20);
        // The first request runs ahead, so its history ends in a token that was never uploaded.
        let options = if seed == 0 { options } else { options.with_constraint(mask.clone()) };
        engine.submit(&tokens[..5], options).unwrap();
        let (answer, figures) = output(&engine.run().unwrap()[0]);

        let whole = [&tokens[..5], &answer].concat();
        let logits = logits_in_chunks(&folder, &whole, whole.len());
        for (index, row) in logits.chunks(128).skip(4).take(20).enumerate() {
            let (length, mut adjusted) = (5 + index, row.to_vec());
            adjust_logits(&mut adjusted, penalties(), &[], &whole[..length], 5);
            if seed == 1 {
                apply_mask(&mut adjusted, &mask);
            }
            assert_eq!(answer[index], choose_token(&adjusted, sampling(seed).into(), length));
            assert_eq!(Some(&figures[index]), log_probabilities(row, answer[index], 8).as_ref());
        }
    }
}

#[test]
fn a_request_is_the_same_alone_and_among_63_others() {
    for name in ["llama", "mlx-affine-mixed", "qwen3-moe"] {
        let tokens = Fixture::open(name).tokens;
        let prompt = |seed: u64| &tokens[seed as usize % 5..][..2 + seed as usize % 11];
        let crowded = options().with_max_sequences(64).with_max_rows(37).with_page_count(60);
        let mut engine = engine(name, crowded);
        for seed in 0..64 {
            engine.submit(prompt(seed), request(seed)).unwrap();
        }
        let answers = engine.run().unwrap();
        let statistics = engine.statistics();
        assert!(statistics.preemptions > 0 && statistics.prefix_hits > 0, "{statistics:?}");
        for seed in (0..64).step_by(7) {
            assert_eq!(output(&answers[seed as usize]), alone(name, prompt(seed), seed), "{name}");
        }
    }
}

#[test]
fn a_prefix_hit_under_a_sliding_window_matches_a_cold_run() {
    let cached = Fixture::open("gpt-oss").tokens[..20].to_vec();
    let branch = [&cached[..10], &[1, 2, 3]].concat();
    let mut engine = engine("gpt-oss", options());
    for (prompt, hit) in [(&cached, 0), (&branch, 8), (&cached, 16)] {
        engine.submit(prompt.as_slice(), request(1)).unwrap();
        let answer = engine.run().unwrap().remove(0);
        assert_eq!(answer.usage.cached_tokens, hit);
        assert_eq!(output(&answer), alone("gpt-oss", prompt, 1));
    }
}

#[test]
fn a_fork_matches_a_request_of_its_own() {
    let prompt = &Fixture::open("llama").tokens[..2 * PAGE_SIZE];
    let mut engine = engine("llama", options());
    let source = engine.submit(prompt, request(0)).unwrap();
    for seed in 1..4 {
        engine.fork(source, request(seed)).unwrap();
    }
    for (answer, seed) in engine.run().unwrap().iter().zip(0..) {
        assert_eq!(answer.usage.cached_tokens, if seed == 0 { 0 } else { prompt.len() - 1 });
        assert_eq!(output(answer), alone("llama", prompt, seed));
    }
}

#[test]
fn a_request_with_nan_fails_alone() {
    // Token 0 has a NaN embedding, and is never chosen.
    let copy = Fixture::open("llama").with_tensors("embed_tokens.weight", |bytes| {
        bytes[..2].copy_from_slice(&bf16::NAN.to_le_bytes());
    });
    let session = session(&Checkpoint::open(copy.path()).unwrap(), options());
    let mut engine = Engine::new(session, EngineOptions::new()).unwrap();
    engine.submit([1, 2, 3, 0, 5], request(0)).unwrap();
    engine.submit([1, 2, 3, 4, 5], request(0)).unwrap();
    let answers = engine.run().unwrap();
    assert_eq!(answers[0].outcome, Err(Error::InvalidLogits { tokens: 5 }));
    assert!(answers[0].tokens.is_empty());
    assert_eq!(output(&answers[1]), alone("llama", &[1, 2, 3, 4, 5], 0));
}

#[test]
fn a_copy_outside_the_pool_is_refused() {
    let checkpoint = Checkpoint::open(Fixture::open("llama").folder).unwrap();
    let error = session(&checkpoint, options()).copy_page(0, 64).unwrap_err();
    assert_eq!(error.to_string(), "page 64 is out of range: the KV pool has 64 pages");
}

//! What a request can ask for beside tokens, and the rules of its length.

use libmir_models::Checkpoint;
use libmir_reference::{ReferenceSession, log_probabilities};
use libmir_runtime::backend::{Bias, Input, Positions, Readback, Sampling};
use libmir_runtime::{Answer, Engine, EngineOptions, FinishReason, RequestOptions, SessionOptions};

use crate::support::{
    Fixture, logits_in_chunks, open_session, options, run, sequence, session, table,
};

fn engine(fixture: &Fixture, options: SessionOptions) -> Engine<ReferenceSession> {
    let checkpoint = Checkpoint::open(&fixture.folder).unwrap();
    Engine::new(session(&checkpoint, options), EngineOptions::new()).unwrap()
}

fn answer(request: RequestOptions) -> Answer {
    let mut engine = engine(&Fixture::open("llama"), options());
    engine.submit([5, 6, 7], request).unwrap();
    engine.run().unwrap().remove(0)
}

#[test]
fn each_row_is_reported_once_through_chunks_hits_and_preemptions() {
    let fixture = Fixture::open("gemma3");
    let mut engine = engine(&fixture, options().with_max_rows(5).with_page_count(7));
    let prompt = &fixture.tokens[..9];
    let asked = [Positions::All, Positions::Last, Positions::All, Positions::Last];
    // Within one scope, equal requests would share all their pages, and none would be preempted.
    for (positions, scope) in asked.into_iter().zip(["a", "b", "c", "a"]) {
        let request = RequestOptions::new()
            .with_max_tokens(14)
            .with_cache_scope(scope)
            .with_prompt_log_probabilities(2);
        engine
            .submit(prompt, request.with_logits(positions).with_hidden_states(positions))
            .unwrap();
    }
    let answers = engine.run().unwrap();
    assert!(engine.statistics().preemptions > 0);

    let whole = [prompt, &answers[0].tokens[..13]].concat();
    let logits = logits_in_chunks(&fixture.folder, &whole, whole.len());
    let (table, vocabulary) = (table(0, whole.len()), logits.len() / whole.len());
    let all = [sequence(0, Input::Tokens(&whole), &table)];
    let hidden =
        run(&mut open_session(&fixture.folder), &all, Readback::Hidden(Positions::All)).values;
    let scores = logits.chunks(vocabulary).zip(&prompt[1..]);
    let scores: Vec<_> =
        scores.map(|(row, &token)| log_probabilities(row, token, 2).unwrap()).collect();
    for (Answer { report, .. }, positions) in answers.iter().zip(asked) {
        let first = if positions == Positions::All { 0 } else { prompt.len() - 1 };
        assert!(report.logits == logits[first * vocabulary..]);
        assert!(report.hidden_states == hidden[first * hidden.len() / whole.len()..]);
        assert_eq!(report.prompt_log_probabilities, scores);
    }
}

#[test]
fn a_stop_token_waits_for_the_least_length() {
    let eager = || RequestOptions::new().with_stop_tokens([9]).with_biases([Bias::new(9, 100.0)]);
    for (request, length) in
        [(eager(), 0), (eager().with_min_tokens(4), 4), (eager().with_min_length(5), 2)]
    {
        let answer = answer(request);
        assert_eq!((answer.tokens.len(), answer.outcome), (length, Ok(FinishReason::Stop(9))));
    }
}

#[test]
fn an_answer_at_its_limit_ends_in_the_last_token_and_decay_ends_one_before() {
    let request = || RequestOptions::new().with_max_tokens(12);
    let plain = answer(request()).tokens;
    let unused = (0..).find(|token| !plain.contains(token)).unwrap();
    assert_eq!(
        answer(request().with_last_token(unused)).tokens,
        [&plain[..11], &[unused]].concat()
    );
    assert_eq!(answer(request().with_max_length(7)).tokens, plain[..4]);

    let decayed = answer(request().with_stop_tokens([unused]).with_length_decay(3, 1e6));
    assert_eq!(decayed.tokens, plain[..4]);
    assert_eq!(decayed.outcome, Ok(FinishReason::Stop(unused)));
}

#[test]
fn by_default_no_token_is_drawn_from_a_padded_head() {
    let mut fixture = Fixture::open("llama");
    let copy = fixture.copy();
    let vocabulary: serde_json::Map<_, _> =
        (0..40).map(|id| (format!("t{id}"), id.into())).collect();
    let tokenizer = serde_json::json!({
        "added_tokens": [],
        "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "t0" },
    });
    std::fs::write(copy.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fixture.folder = copy.path().into();

    let mut engine = engine(&fixture, SessionOptions::new());
    let sampling = Sampling::new(100.0, 0, 1.0, 1).unwrap();
    engine.submit([5], RequestOptions::new().with_max_tokens(40).with_sampling(sampling)).unwrap();
    let tokens = engine.run().unwrap().remove(0).tokens;
    assert!(tokens.len() == 40 && tokens.iter().all(|&token| token < 40), "{tokens:?}");
}

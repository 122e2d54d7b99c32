use libmir_runtime::backend::{Bias, TokenMask};
use libmir_runtime::{CallbackError, Constraint, Engine, EngineOptions, Error, FinishReason};

use super::toy::{POISON, Toy};
use super::{answer, engine, greedy, up_to};

const VOCABULARY: usize = POISON as usize;

#[test]
fn a_request_that_can_never_run_is_refused_with_its_numbers() {
    let mut engine = engine(2, 1, 4);
    let mut refuse =
        |prompt: &[u32], options| engine.submit(prompt, options).unwrap_err().to_string();
    assert_eq!(refuse(&[], up_to(1)), "the input has no tokens");
    assert_eq!(refuse(&[1; 41], up_to(1)), "41 tokens do not fit in the context of 40");
    assert_eq!(refuse(&[1, 13], up_to(1)), "token 13 is outside the vocabulary of 13 tokens");
    assert_eq!(
        refuse(&[1; 3], up_to(7)),
        "a prompt of 3 tokens and an answer of 7 need 3 KV pages of 4 tokens, but the pool has 2"
    );
    assert_eq!(
        refuse(&[1], up_to(1).with_log_probabilities(257)),
        "log_probabilities is 257, but must be from 0 to 256"
    );
    assert_eq!(
        refuse(&[1], up_to(1).with_constraint(TokenMask::all(13))),
        "the mask covers 13 tokens, but the session samples from 12"
    );
    assert_eq!(refuse(&[1], up_to(1).with_stop_strings(["a"])), "stop strings need a text decoder");
    assert!(refuse(&[1], up_to(1).with_stop_strings([""])).contains("length is 0"));
    assert!(refuse(&[1], up_to(1).with_stop_strings(["a"; 65])).contains("at most 64"));
    assert!(refuse(&[1], up_to(1).with_biases([Bias::ban(13)])).contains("token 13 is outside"));
    assert!(refuse(&[1], up_to(1).with_biases([Bias::new(1, f32::NAN)])).contains("a number"));
    assert!(refuse(&[1], up_to(1).with_biases(vec![Bias::new(1, 1.0); 1025])).contains("1024"));
    assert!(refuse(&[1; 3], up_to(1).with_max_length(3)).contains("more than the prompt"));
    assert!(engine.is_idle());
    assert_eq!(answer(&mut engine, [1; 3], up_to(6)).outcome, Ok(FinishReason::Length));
}

#[test]
fn a_limit_past_the_context_ends_with_the_context() {
    let answer = answer(&mut engine(10, 1, 16), [1; 38], up_to(usize::MAX));
    assert_eq!((answer.tokens.len(), answer.outcome), (3, Ok(FinishReason::Context)));
}

/// Allows everything at first, and then changes to the next mask, or fails if there is none.
struct Faulty(TokenMask, Option<TokenMask>);

impl Constraint for Faulty {
    fn allowed(&self) -> &TokenMask {
        &self.0
    }

    fn advance(&mut self, _: u32) -> Result<(), CallbackError> {
        self.0 = self.1.take().ok_or("no rule")?;
        Ok(())
    }
}

#[test]
fn a_faulty_constraint_fails_its_request_alone() {
    for (next, error) in [
        (None, Error::Callback { name: "constraint", message: "no rule".into() }),
        (Some(TokenMask::none(VOCABULARY)), Error::NothingAllowed),
        (Some(TokenMask::all(3)), Error::MaskVocabulary { covered: 3, vocabulary: VOCABULARY }),
    ] {
        let mut engine = engine(8, 2, 8);
        let constraint = Faulty(TokenMask::all(VOCABULARY), next);
        engine.submit([1], up_to(5).with_constraint(constraint)).unwrap();
        engine.submit([2], up_to(5)).unwrap();
        let answers = engine.run().unwrap();
        assert_eq!((&answers[0].tokens, &answers[0].outcome), (&greedy(&[1], 1), &Err(error)));
        assert_eq!(answers[1].tokens, greedy(&[2], 5));
    }
}

/// Panics in its call number `.1`.
struct Panicking(TokenMask, std::cell::Cell<usize>);

impl Panicking {
    fn count(&self) {
        assert!(self.1.replace(self.1.get().wrapping_sub(1)) > 0, "a bug");
    }
}

impl Constraint for Panicking {
    fn allowed(&self) -> &TokenMask {
        self.count();
        &self.0
    }

    fn advance(&mut self, _: u32) -> Result<(), CallbackError> {
        self.count();
        Ok(())
    }
}

#[test]
fn a_constraint_that_panics_fails_its_request_alone() {
    let error = Error::Callback { name: "constraint", message: "it panicked: a bug".into() };
    for call in 0..4 {
        let mut engine = engine(8, 2, 8);
        let constraint = Panicking(TokenMask::all(VOCABULARY), call.into());
        let submitted = engine.submit([1], up_to(5).with_constraint(constraint));
        engine.submit([2], up_to(5)).unwrap();
        let mut answers = engine.run().unwrap();
        assert_eq!(answers.pop().unwrap().tokens, greedy(&[2], 5));
        assert_eq!(submitted.and_then(|_| answers.remove(0).outcome), Err(error.clone()));
    }
}

#[test]
fn a_full_queue_refuses_until_a_request_has_started() {
    let mut engine =
        Engine::new(Toy::new(8, 1, 8), EngineOptions::new().with_max_waiting(2)).unwrap();
    let first = engine.submit([1], up_to(5)).unwrap();
    engine.submit([2], up_to(5)).unwrap();
    let full = Err(Error::QueueFull { max_waiting: 2 });
    assert_eq!((engine.submit([3], up_to(5)), engine.fork(first, up_to(5))), (full.clone(), full));
    engine.step().unwrap();
    engine.submit([3], up_to(5)).unwrap();
}

#[test]
fn any_number_of_bans_and_a_narrower_vocabulary_hold() {
    let mut engine = engine(16, 1, 8);
    engine.limit_vocabulary(4);
    let bans = (0..2000).map(|index| Bias::ban(index % 3));
    assert_eq!(answer(&mut engine, [1], up_to(9).with_biases(bans)).tokens, [3; 9]);
}

#[test]
fn the_shortest_limit_ends_an_answer() {
    let mut engine = engine(16, 1, 8);
    let timed = up_to(9).with_max_time(std::time::Duration::ZERO);
    for (options, tokens) in
        [(up_to(9).with_max_length(7), 4), (up_to(2).with_max_length(7), 2), (timed, 1)]
    {
        let answer = answer(&mut engine, [1; 3], options);
        assert_eq!((answer.tokens.len(), answer.outcome), (tokens, Ok(FinishReason::Length)));
    }
}

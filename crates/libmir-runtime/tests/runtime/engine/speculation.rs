//! Who drafts, how many drafts are made, and when steps overlap. Times are the toy's own figures.

use std::time::Duration;

use libmir_runtime::backend::TokenMask;
use libmir_runtime::kv::CacheGroups;
use libmir_runtime::{
    Answer, CallbackError, Constraint, Drafter, Engine, EngineOptions, Lookup, RequestOptions,
};

use super::toy::{POISON, Toy, favour, guesses};
use super::{greedy, up_to};

const ALWAYS: u32 = 4;
const LONG: usize = 400;

fn toy(sequences: usize) -> Toy {
    let toy = Toy::new(sequences * LONG / 3, sequences, 1024);
    toy.with_groups(CacheGroups::new()).with_context(2 * LONG)
}

fn fixed(toy: Toy) -> Engine<Toy> {
    Engine::new(toy, EngineOptions::new().with_draft_length(5)).unwrap()
}

fn answer(engine: &mut Engine<Toy>, options: RequestOptions) -> Answer {
    engine.submit([1, 2], options).unwrap();
    let answer = engine.run().unwrap().remove(0);
    assert_eq!(answer.tokens, greedy(&[1, 2], answer.tokens.len()));
    answer
}

/// How long `batch` answers take, as a multiple of their time without drafts, if a row adds this `share`
/// of an empty step.
fn relative_time(batch: usize, right: u32, share: f32) -> f32 {
    let mut toy = toy(batch).with_drafter(right);
    toy.costs[1] = Duration::from_secs_f32(share);
    let mut engine = Engine::new(toy, EngineOptions::new()).unwrap();
    for _ in 0..batch {
        engine.submit([1, 2], up_to(LONG)).unwrap();
    }
    assert!(engine.run().unwrap().iter().all(|answer| answer.tokens.len() == LONG));
    let time = |rows: usize| 1.0 + share * rows as f32;
    let total: f32 = engine.executor().steps.iter().map(|rows| time(rows.iter().sum())).sum();
    total / (LONG as f32 * time(batch))
}

#[test]
fn right_drafts_spare_steps_and_a_drafter_that_panics_is_dropped() {
    let mut engine = fixed(toy(1));
    let usage = answer(&mut engine, up_to(14).with_drafter(greedy)).usage;
    assert_eq!((usage.drafts, usage.accepted_drafts), (11, 11));
    assert_eq!(engine.executor().steps, [[7], [6], [2]]);
    assert_eq!(engine.statistics().accepted_drafts[..6], [3, 2, 2, 2, 2, 0]);

    let broken = |tokens: &[u32], _| tokens[40..].to_vec();
    assert_eq!(answer(&mut engine, up_to(4).with_drafter(broken)).usage.generated_tokens, 4);
}

#[test]
fn steps_overlap_unless_the_host_has_a_guess() {
    let overlaps = |toy, options| {
        let mut engine = fixed(toy);
        let accepted = answer(&mut engine, options).usage.accepted_drafts;
        (engine.executor().overlapped as f32 / engine.executor().steps.len() as f32, accepted)
    };
    let (share, accepted) = overlaps(toy(1).with_drafter(3), up_to(200));
    assert!(share > 0.9 && accepted > 140, "{share}, {accepted}");
    assert!(overlaps(toy(1), up_to(200).with_drafter(|_: &[u32], _| Vec::new())).0 > 0.99);

    // This one starts to guess while steps overlap.
    let late = |all: &[u32], most| guesses(all, if all.len() > 100 { most } else { 0 }, ALWAYS);
    assert!(overlaps(toy(1), up_to(200).with_drafter(late)).1 > 80);
}

#[test]
fn an_executor_that_looks_up_goes_on_with_a_copy_so_that_steps_overlap() {
    let run = |toy: Toy, looks_up, eighths| {
        let options = EngineOptions::new().with_draft_length(2).with_lookup(looks_up);
        let mut engine = Engine::new(toy, options).unwrap();
        engine.submit([0; 8], up_to(LONG).with_biases([favour(eighths)])).unwrap();
        let answer = engine.run().unwrap().remove(0);
        let waits = engine.executor().steps.len() - engine.executor().overlapped;
        (answer.tokens, answer.usage.accepted_drafts, waits)
    };
    // Only the start of a copy is waited for. With 8 it never ends, and with 7 it often begins anew.
    for eighths in [8, 7] {
        let plain = run(toy(1).with_lookup(), false, eighths);
        let host = run(toy(1), true, eighths);
        let (tokens, accepted, waits) = run(toy(1).with_lookup(), true, eighths);
        assert_eq!((&plain.0, plain.1, &host.0), (&tokens, 0, &tokens));
        assert!(accepted >= host.1, "{accepted} for {}", host.1);
        assert!(waits < host.2 && (eighths < 8 || waits <= 3), "{waits} for {}", host.2);
    }
}

#[test]
fn a_constraint_gets_drafts_only_if_it_looks_ahead() {
    struct Blind(TokenMask);

    impl Constraint for Blind {
        fn allowed(&self) -> &TokenMask {
            &self.0
        }

        fn advance(&mut self, _: u32) -> Result<(), CallbackError> {
            Ok(())
        }
    }
    let (mut engine, all) = (fixed(toy(1).with_drafter(ALWAYS)), TokenMask::all(POISON as usize));
    assert_eq!(
        answer(&mut engine, up_to(21).with_constraint(all.clone())).usage.accepted_drafts,
        16
    );
    assert_eq!(answer(&mut engine, up_to(21).with_constraint(Blind(all))).usage.drafts, 0);
}

#[test]
fn drafts_are_made_where_they_pay_and_cost_little_where_they_do_not() {
    // Four right drafts a step take (1 + 5 / 50) / (1 + 1 / 50) / 5 = 0.216.
    for (batch, right, share, most) in [
        (1, ALWAYS, 0.02, 0.24),
        (8, 3, 0.02, 0.5),
        (1, 0, 0.02, 1.02),
        (1, 0, 0.5, 1.02),
        (8, 1, 0.5, 1.02),
        (40, 2, 0.5, 1.02),
    ] {
        let time = relative_time(batch, right, share);
        assert!(time < most, "{time} for {batch} at {right} in 4, with rows of {share}");
    }
}

#[test]
fn lookup_follows_the_longest_match_and_among_equals_the_latest() {
    for (tokens, expected) in [
        (&[][..], &[][..]),
        (&[1, 2, 3, 4, 1, 2, 3], &[]),
        (&[1, 2, 3, 4, 5, 1, 2, 3, 4, 6, 7, 8, 9, 0, 1, 2, 3, 4], &[6, 7, 8, 9, 0]),
        (&[0, 1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 6, 0, 1, 2, 3, 4], &[5, 9, 1, 2, 3]),
        (&[1, 2, 1, 2, 1, 2, 1], &[2, 1, 2, 1, 2]),
    ] {
        assert_eq!(Lookup.draft(tokens, 5), expected);
        assert!(Lookup::fill(tokens, 5).starts_with(expected));
    }
}

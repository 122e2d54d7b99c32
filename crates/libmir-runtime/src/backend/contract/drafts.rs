//! Steps with drafts. An executor that takes none only has to refuse them.

use super::harness::{Harness, SAMPLED_VOCABULARY, sequence};
use crate::backend::bias::Bias;
use crate::backend::executor::Executor;
use crate::backend::mask::TokenMask;
use crate::backend::output::StepOutput;
use crate::backend::step::{Input, Step};

const PROMPT: usize = 6;
const DRAFTS: usize = 3;

pub(super) fn excess_drafts_are_refused<E: Executor>(harness: &mut Harness<E>) {
    let (most, most_own) = (harness.limits.max_drafts, harness.limits.max_own_drafts);
    for (drafts, own) in [(vec![1; most + 1], 0), (Vec::new(), most_own + 1), (vec![1], 1)] {
        let lease = harness.lease(1 + drafts.len() + own);
        let part = sequence(0, Input::Tokens(&[2]), lease.table());
        let step = [part.with_drafts(&drafts).with_own_drafts(own)];
        assert!(harness.executor.enqueue(&Step::new(&step)).is_err(), "excess drafts are refused");
    }
}

pub(super) fn drafts_never_change_an_answer<E: Executor>(harness: &mut Harness<E>) {
    let (prompt, most) = (harness.text[..PROMPT].to_vec(), harness.limits.max_drafts.min(DRAFTS));
    let answer = plain_answer(harness, most + 2);
    for (right, is_read) in (0..=most).flat_map(|right| [(right, true), (right, false)]) {
        let wrong = answer[right..].iter().map(|token| token ^ 1);
        let drafts: Vec<_> = answer[..right].iter().copied().chain(wrong).take(most).collect();
        let mut lease = harness.lease(PROMPT + most);
        harness.enqueue(&[sequence(1, Input::Tokens(&prompt), lease.table()).with_drafts(&drafts)]);
        let mut gained = Vec::new();
        if is_read {
            gained = tokens(harness.read());
            harness.cache.take_back(&mut lease, PROMPT + right).expect("drafts are not committed");
        }
        harness.grow(&mut lease, 1);
        harness.enqueue(&[sequence(1, Input::Sampled, lease.table())]);
        (0..2 - usize::from(is_read)).for_each(|_| gained.extend(tokens(harness.read())));
        assert_eq!(gained, answer[..right + 2], "exactly the right drafts are accepted");
        harness.cache.release(&mut lease).expect("its blocks are its own");
    }
}

pub(super) fn steps_in_flight_move_back_over_rejected_drafts<E: Executor>(
    harness: &mut Harness<E>,
) {
    if harness.limits.max_drafts < DRAFTS {
        return;
    }
    let counting =
        Vec::from_iter((0..9).map(|at| Bias::force(at as u32 + 1).with_positions(at..at + 1)));
    let (prompt, mut lease, mut answer) =
        (harness.text[..PROMPT].to_vec(), harness.cache.start(), Vec::new());
    let steps = [
        (Input::Tokens(&prompt), &[1, 9, 3][..]),
        (Input::Sampled, &[3, 4, 9]),
        (Input::Sampled, &[]),
    ];
    for (number, (input, drafts)) in steps.into_iter().enumerate() {
        harness.grow(&mut lease, input.rows() + drafts.len());
        harness.enqueue(&[sequence(1, input, lease.table())
            .with_drafts(drafts)
            .with_biases(&counting, PROMPT)]);
        if number == 1 {
            answer = tokens(harness.read());
            let kept = lease.token_count() - 2;
            harness.cache.take_back(&mut lease, kept).expect("drafts are not committed");
        }
    }
    (0..2).for_each(|_| answer.extend(tokens(harness.read())));
    assert_eq!(answer, [1, 2, 3, 4, 5, 6], "each row chooses for the position that it ends up at");
}

pub(super) fn each_draft_has_its_mask<E: Executor>(harness: &mut Harness<E>) {
    let (prompt, most) = (harness.text[..PROMPT].to_vec(), harness.limits.max_drafts.min(DRAFTS));
    let forced = &[9, 4, 17, 2][..=most];
    let only = |&token: &u32| {
        let mut mask = TokenMask::none(SAMPLED_VOCABULARY);
        mask.allow(token);
        mask
    };
    let (masks, lease) = (Vec::from_iter(forced.iter().map(only)), harness.lease(PROMPT + most));
    let part = sequence(0, Input::Tokens(&prompt), lease.table()).with_allowed(&masks[0]);
    harness.enqueue(&[part.with_drafts(&forced[..most]).with_draft_masks(&masks[1..])]);
    assert_eq!(tokens(harness.read()), forced, "each row follows its own mask");
}

pub(super) fn own_drafts_are_those_made_ahead<E: Executor>(harness: &mut Harness<E>) {
    let most = harness.limits.max_own_drafts.min(DRAFTS);
    let (answer, mut lease) = (plain_answer(harness, most + 2), harness.cache.start());
    harness.advance(&mut lease, PROMPT, &[]);
    harness.grow(&mut lease, 1 + most);
    let step = [sequence(0, Input::Tokens(&answer[..1]), lease.table()).with_own_drafts(most)];
    let drafts = harness.executor.draft(&step).expect("a valid step is drafted").concat();
    assert_eq!(drafts.len(), most, "the drafter makes as many as are asked for");
    let right = drafts.iter().zip(&answer[1..]).take_while(|(draft, token)| draft == token).count();
    harness.enqueue(&step);
    assert_eq!(tokens(harness.read()), answer[1..right + 2], "the right drafts are accepted");
}

pub(super) fn lookup_follows_the_longest_match<E: Executor>(harness: &mut Harness<E>) {
    if !harness.limits.looks_up || harness.limits.max_own_drafts < DRAFTS {
        return;
    }
    for (tokens, expected) in [
        (&[1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3][..], [4, 5, 9]),
        (&[1, 2, 3, 1, 4, 5, 6, 1], [4, 5, 6]),
        (&[1, 2, 3, 2], [3, 2, 3]),
        (&[1, 2], [2, 2, 2]),
    ] {
        let (known, last) = tokens.split_at(tokens.len() - 1);
        let mut lease = harness.lease(known.len());
        harness.run(&Step::new(&[sequence(0, Input::Tokens(known), lease.table())]));
        harness.grow(&mut lease, 1 + DRAFTS);
        let step = [sequence(0, Input::Tokens(last), lease.table()).with_own_drafts(DRAFTS)];
        let drafts = harness.executor.draft(&step).expect("a valid step is drafted");
        assert_eq!(drafts, [expected], "lookup copies what followed the longest match");
    }
}

pub(super) fn lookup_goes_on_behind_a_step_in_flight<E: Executor>(harness: &mut Harness<E>) {
    const TEXT: [u32; PROMPT] = [1, 2, 3, 4, 5, 1];
    // The answer is forced. Each step gains the guesses that are right, and one more.
    const GAINS: [&[u32]; 9] = [
        &[2],
        &[3, 4, 5, 1],
        &[2, 9],
        &[3],
        &[4, 5, 1, 2],
        &[9, 3, 4, 5],
        &[1, 2, 9, 3],
        &[4, 7],
        &[7, 7, 7, 7],
    ];
    if !harness.limits.looks_up || harness.limits.max_own_drafts < DRAFTS {
        return;
    }
    let force = |(at, token)| Bias::force(token).with_positions(at..at + 1);
    let forced = Vec::from_iter(GAINS.concat().into_iter().enumerate().map(force));
    let (mut lease, mut unread_drafts) = (harness.lease(PROMPT), 0);
    harness
        .enqueue(&[sequence(1, Input::Tokens(&TEXT), lease.table()).with_biases(&forced, PROMPT)]);
    for gain in GAINS {
        harness.grow(&mut lease, 1 + DRAFTS);
        let part = sequence(1, Input::Sampled, lease.table()).with_own_drafts(DRAFTS);
        harness.enqueue(&[part.with_biases(&forced, PROMPT)]);
        assert_eq!(tokens(harness.read()), gain, "lookup sees the tokens that stand, read or not");
        let kept = lease.token_count() - (1 + unread_drafts - gain.len());
        harness.cache.take_back(&mut lease, kept).expect("drafts are not committed");
        unread_drafts = DRAFTS;
    }
}

fn plain_answer<E: Executor>(harness: &mut Harness<E>, length: usize) -> Vec<u32> {
    let (prompt, mut lease) = (harness.text[..PROMPT].to_vec(), harness.lease(PROMPT));
    let mut answer = Vec::new();
    for step in 0..length {
        let input = if step == 0 { Input::Tokens(&prompt) } else { Input::Sampled };
        answer.extend(harness.run(&Step::new(&[sequence(0, input, lease.table())])).tokens);
        harness.grow(&mut lease, 1);
    }
    answer
}

/// All that the one sequence of a step has gained.
fn tokens(output: StepOutput) -> Vec<u32> {
    output.accepted.iter().flatten().map(|draft| draft.token).chain(output.tokens).collect()
}

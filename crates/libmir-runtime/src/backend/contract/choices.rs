//! How tokens are chosen, and what is reported with them.

use super::harness::{Harness, SAMPLED_VOCABULARY, sequence};
use crate::backend::bias::Bias;
use crate::backend::executor::Executor;
use crate::backend::mask::TokenMask;
use crate::backend::penalties::Penalties;
use crate::backend::sampling::Sampling;
use crate::backend::step::{Input, Positions, Readback, SequenceStep, Step};

/// Outweighs any model's own preference.
const STRONG: f32 = 1e6;

pub(super) fn rules_decide_the_token<E: Executor>(harness: &mut Harness<E>) {
    // The prompt is the first four.
    let tokens = [5, 6, 7, 8, 9, 5, 6];
    let favour = |token, rank: u32| Bias::new(token, STRONG * rank as f32);
    let neutral = Penalties::default();
    let penalties = |repetition, presence, frequency| {
        Penalties::new(repetition, presence, frequency).expect("they are finite")
    };
    let mut not_three = TokenMask::all(SAMPLED_VOCABULARY);
    not_three.forbid(3);
    let past = SAMPLED_VOCABULARY as u32;
    let cases = [
        ("biases add up", vec![favour(1, 3), favour(2, 2), favour(2, 2)], neutral, 2),
        ("a ban holds", vec![favour(1, 2), favour(2, 1), Bias::ban(1)], neutral, 2),
        ("a force beats a ban", vec![favour(1, 1), Bias::ban(2), Bias::force(2)], neutral, 2),
        ("a mask beats a force", vec![favour(1, 1), Bias::force(3)], neutral, 1),
        ("padding is not sampled", vec![favour(1, 1), Bias::force(past)], neutral, 1),
        (
            "a prefix must end the sequence",
            vec![favour(1, 1).with_prefix([5, 6]), favour(2, 2).with_prefix([5])],
            neutral,
            1,
        ),
        (
            "positions count in the answer",
            vec![favour(1, 1).with_positions(3..4), favour(2, 2).with_positions(0..3)],
            neutral,
            1,
        ),
        ("a bias grows", vec![favour(1, 1), favour(2, 7), Bias::growing(1, 2.0)], neutral, 1),
        ("no n-gram recurs", vec![favour(7, 2), favour(9, 1)], neutral.with_no_repeat_ngram(3), 9),
        (
            "no n-gram of the prompt recurs",
            vec![favour(8, 2), favour(9, 1)],
            neutral.with_no_prompt_ngram(1),
            9,
        ),
        (
            "the prompt is boosted",
            vec![favour(8, 1), favour(9, 2)],
            neutral.with_prompt_boost(4.0).expect("it is finite"),
            8,
        ),
        ("repetition is penalized", vec![favour(8, 2), favour(1, 1)], penalties(4.0, 0.0, 0.0), 1),
        (
            "presence counts in the answer",
            vec![favour(9, 2), favour(8, 1)],
            penalties(1.0, 2.0 * STRONG, 0.0),
            8,
        ),
        (
            "extremes saturate",
            vec![favour(8, 1), Bias::ban(7)],
            penalties(1e-38, f32::MAX, f32::MAX),
            8,
        ),
    ];
    for (promise, biases, penalties, expected) in cases {
        let lease = harness.lease(tokens.len());
        let ruled = sequence(0, Input::Tokens(&tokens), lease.table()).with_allowed(&not_three);
        let output =
            harness.run(&Step::new(&[ruled.with_biases(&biases, 4).with_penalties(penalties, 4)]));
        assert_eq!(output.tokens, [expected], "{promise}");
    }
}

pub(super) fn late_masks_decide_the_token<E: Executor>(harness: &mut Harness<E>) {
    let only = |token| {
        let mut mask = TokenMask::none(SAMPLED_VOCABULARY);
        mask.allow(token);
        mask
    };
    let (stale, favour) = (only(9), [Bias::force(4)]);
    let mut leases = [3, 3, 3].map(|tokens| harness.lease(tokens));
    let inputs = [Input::Tokens(&[5, 6, 7]), Input::Sampled, Input::Sampled, Input::Sampled];
    for (token, input) in (10..).zip(inputs) {
        let part = |index: usize| sequence(index as u128, input, leases[index].table());
        let parts = [
            part(0).with_allowed(&stale),
            part(1).with_biases(&favour, 3),
            part(2).with_allowed(&stale).with_log_probabilities(0),
        ];
        let (step, executor) = (Step::new(&parts).with_late_masks(true), &mut harness.executor);
        let is_taken = executor.enqueue(&step).is_ok();
        assert_eq!(
            is_taken, harness.limits.takes_late_masks,
            "the limits say if masks may be late"
        );
        if !is_taken {
            return;
        }
        assert!(executor.enqueue(&step).is_err(), "no step follows one that awaits its masks");
        assert!(executor.give_masks(&[&stale]).is_err(), "too few masks are refused");
        executor.give_masks(&[&only(token), &only(token + 10)]).expect("the masks are taken");
        let output = executor.read().expect("a step is read once it has its masks");
        assert_eq!(output.tokens, [token, 4, token + 10], "late masks hold");
        assert!(output.log_probabilities[2].is_some(), "figures come with late masks");
        leases.iter_mut().for_each(|lease| harness.grow(lease, 1));
    }
}

pub(super) fn a_draw_follows_its_seed<E: Executor>(harness: &mut Harness<E>) {
    // So high a temperature makes all tokens as likely, and the biases fix their order.
    let order = |token| Bias::new(token, -STRONG * 1.1_f32.powi(token as i32));
    let biases: Vec<_> = (0..SAMPLED_VOCABULARY as u32).map(order).collect();
    let leases = [3, 1, 5, 1].map(|tokens| harness.lease(tokens));
    let sampling = |seed| Sampling::new(1e30, 0, 1.0, seed).expect("the settings are valid");
    let parts = leases.iter().zip(0..).map(|(lease, seed)| SequenceStep {
        sampling: sampling(seed).into(),
        biases: &biases,
        ..sequence(seed.into(), Input::Tokens(&[4; 5][..lease.token_count()]), lease.table())
    });
    let drawn = harness.run(&Step::new(&parts.collect::<Vec<_>>())).tokens;
    let draws =
        leases.iter().zip(0..).map(|(lease, seed)| sampling(seed).draw(lease.token_count()));
    let expected: Vec<_> = draws.map(|draw| (draw * SAMPLED_VOCABULARY as f32) as u32).collect();
    assert_eq!(drawn, expected, "a draw depends on its seed and its position alone");
}

pub(super) fn each_sequence_gets_its_own_rows<E: Executor>(harness: &mut Harness<E>) {
    let (text, leases) = (harness.text.clone(), [6, 2, 1, 6].map(|tokens| harness.lease(tokens)));
    let part = |index: usize| {
        let table = leases[index].table();
        sequence(index as u128, Input::Tokens(&text[..table.token_count()]), table)
    };
    let [all, last] = [Positions::All, Positions::Last];
    let parts = [
        part(0).with_readback(Readback::Hidden(last)).with_readback(Readback::Logits(all)),
        part(1),
        part(2).with_readback(Readback::Logits(last)).with_log_probabilities(1),
        part(3).with_readback(Readback::Hidden(all)).with_scored(&text[1..6], 2),
    ];
    let output = harness.run(&Step::new(&parts));
    let (width, vocabulary) = (harness.limits.hidden_size, harness.limits.vocabulary);
    assert_eq!(output.values.len(), 7 * (width + vocabulary), "only what is asked for comes back");
    let (last_hidden, rest) = output.values.split_at(width);
    let (logits, hidden) = rest.split_at(7 * vocabulary);
    harness.assert_logits(0, &logits[..6 * vocabulary]);
    harness.assert_logits(0, &logits[6 * vocabulary..]);
    harness.assert_close(last_hidden, &hidden[5 * width..]);

    let score = |(row, &token): (&[f32], &u32)| {
        let total: f32 =
            row[..SAMPLED_VOCABULARY].iter().map(|it| (it - row[token as usize]).exp()).sum();
        -total.ln()
    };
    let expected: Vec<_> = logits.chunks(vocabulary).zip(&text[1..6]).map(score).collect();
    let scores = &output.scores[3];
    let is_near =
        |(actual, expected): (f32, f32)| (actual - expected).abs() < 0.01 * (1.0 - expected);
    assert!(scores.len() == 5 && scores.iter().all(|it| it.top.len() == 2), "each token is scored");
    assert!(
        scores.iter().map(|it| it.chosen).zip(expected).all(is_near),
        "scores follow the logits"
    );
    let figures =
        output.log_probabilities[2].as_ref().expect("figures come where they are asked for");
    assert_eq!(figures.top[0].token, output.tokens[2], "the greedy token is the likeliest");
}

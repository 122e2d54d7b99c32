//! How steps are composed, queued and refused.

use super::harness::{ALL_LOGITS, Harness, LENGTH, sequence};
use crate::backend::executor::Executor;
use crate::backend::step::{Input, Step};

pub(super) fn chunks_change_nothing<E: Executor>(harness: &mut Harness<E>) {
    for chunks in [&[1; LENGTH][..], &[3, 9, 1, 2, 15]] {
        let mut lease = harness.cache.start();
        chunks.iter().for_each(|&rows| harness.advance(&mut lease, rows, &[]));
    }
}

pub(super) fn sequences_share_a_step_in_any_order<E: Executor>(harness: &mut Harness<E>) {
    let text = harness.text.clone();
    for positions in [[0..7, 11..12, 5..9, 20..21], [3..4, 0..1, 17..18, 8..9]] {
        let leases = positions.clone().map(|rows| {
            let mut lease = harness.cache.start();
            (rows.start > 0).then(|| harness.advance(&mut lease, rows.start, &[]));
            harness.grow(&mut lease, rows.len());
            lease
        });
        let parts = positions.iter().zip(&leases).zip(0..);
        let parts = parts.map(|((rows, lease), id)| {
            sequence(id, Input::Tokens(&text[rows.clone()]), lease.table())
        });
        let output = harness.run(&Step::new(&parts.collect::<Vec<_>>()).with_readback(ALL_LOGITS));
        let mut logits = output.values.as_slice();
        for rows in positions {
            let own = logits.split_off(..rows.len() * harness.limits.vocabulary);
            harness.assert_logits(rows.start, own.expect("each sequence has its rows"));
        }
    }
}

pub(super) fn a_step_goes_on_from_an_unread_token<E: Executor>(harness: &mut Harness<E>) {
    assert!(harness.executor.read().is_err(), "there is nothing to read before a step");
    let (mut lease, mut tokens) = (harness.lease(5), harness.text[..5].to_vec());
    let first =
        harness.executor.enqueue(&Step::new(&[sequence(1, Input::Tokens(&tokens), lease.table())]));
    harness.grow(&mut lease, 1);
    let next = [sequence(1, Input::Sampled, lease.table())];
    let second = harness.executor.enqueue(&Step::new(&next).with_readback(ALL_LOGITS));
    first.and(second).expect("two steps may be in flight");
    let other = harness.lease(1);
    let third =
        harness.executor.enqueue(&Step::new(&[sequence(2, Input::Tokens(&[1]), other.table())]));
    assert!(third.is_err(), "a third step in flight is refused");

    tokens.extend(harness.executor.read().expect("the first step is read").tokens);
    let logits = harness.executor.read().expect("the second step is read").values;
    let fresh = harness.lease(6);
    let all = [sequence(3, Input::Tokens(&tokens), fresh.table())];
    let expected = harness.run(&Step::new(&all).with_readback(ALL_LOGITS)).values;
    harness.assert_close(&logits, &expected[5 * harness.limits.vocabulary..]);
}

pub(super) fn a_refused_step_changes_nothing<E: Executor>(harness: &mut Harness<E>) {
    let mut lease = harness.cache.start();
    harness.advance(&mut lease, 9, &[]);
    let (table, unknown) = (lease.table().clone(), [harness.limits.vocabulary as u32]);
    let mut longer = table.clone();
    longer.set_token_count(10);
    let one = Input::Tokens(&[2]);
    let refusals = [
        ("no sequence", vec![]),
        ("a token that the model lacks", vec![sequence(0, Input::Tokens(&unknown), &table)]),
        ("a token sampled for another position", vec![sequence(0, Input::Sampled, &table)]),
        ("a token sampled for another sequence", vec![sequence(1, Input::Sampled, &longer)]),
        ("one sequence twice", vec![sequence(0, one, &table), sequence(0, one, &longer)]),
        ("two tokens for one slot", vec![sequence(0, one, &table), sequence(1, one, &table)]),
    ];
    for (fault, sequences) in refusals {
        assert!(harness.executor.enqueue(&Step::new(&sequences)).is_err(), "{fault} is refused");
    }
    harness.advance(&mut lease, 4, &[]);
}

//! What the KV pool keeps.

use super::harness::{ALL_LOGITS, Harness, sequence};
use crate::backend::executor::Executor;
use crate::backend::step::{Input, Step};
use crate::kv::{BlockTable, Content};

pub(super) fn forks_and_hits_go_on_as_a_fresh_run<E: Executor>(harness: &mut Harness<E>) {
    let (mut source, text) = (harness.cache.start(), harness.text.clone());
    harness.cache.mark(&mut source, Content::new(&text, &[]), 16);
    harness.advance(&mut source, 16, &[]);
    let snapshot = harness.cache.snapshot(&mut source, 16).expect("the pool has room");
    harness.advance(&mut source, 2, &snapshot);

    let (mut fork, copies) = harness.cache.fork(&source, 18).expect("the source has its end");
    harness.advance(&mut fork, 7, &copies);
    harness.advance(&mut source, 12, &[]);
    for lease in [&mut source, &mut fork] {
        harness.cache.release(lease).expect("its blocks are its own");
    }
    let (mut hit, copies) =
        harness.cache.find(Content::new(&text[..19], &[])).expect("blocks are free");
    assert_eq!(hit.token_count(), 16, "a marked place is found");
    harness.advance(&mut hit, 14, &copies);
}

pub(super) fn tokens_are_taken_back<E: Executor>(harness: &mut Harness<E>) {
    if harness.limits.groups.has_state() {
        return;
    }
    let mut lease = harness.cache.start();
    harness.advance(&mut lease, 14, &[]);
    harness.grow(&mut lease, 5);
    harness.run(&Step::new(&[sequence(0, Input::Tokens(&[7; 5]), lease.table())]));
    harness.cache.take_back(&mut lease, 14).expect("they are not committed");
    harness.advance(&mut lease, 9, &[]);
}

pub(super) fn whole_pages_are_copied<E: Executor>(harness: &mut Harness<E>) {
    let outside = harness.limits.page_count as u32;
    assert!(harness.executor.copy_page(0, outside).is_err(), "a page outside the pool is refused");
    if harness.limits.groups.has_state() {
        return;
    }
    let text = harness.text.clone();
    let run = |harness: &mut Harness<E>, pages: &[u32], rows: std::ops::Range<usize>| {
        let table = BlockTable::from_pages(pages.into(), rows.end);
        let part = [sequence(0, Input::Tokens(&text[rows.clone()]), &table)];
        let logits = harness.run(&Step::new(&part).with_readback(ALL_LOGITS)).values;
        harness.assert_logits(rows.start, &logits);
    };
    run(harness, &[outside - 1, 3, 40], 0..10);
    harness.executor.copy_page(40, 17).expect("both pages are in the pool");
    run(harness, &[outside - 1, 3, 17, 0], 10..15);
}

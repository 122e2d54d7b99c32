use libmir_runtime::backend::TokenMask;
use libmir_runtime::kv::Extra;
use libmir_runtime::{Engine, EngineOptions, Error, FinishReason, Prompt, RequestOptions};

use super::toy::{POISON, Toy};
use super::{answer, engine, greedy, up_to};

#[test]
fn a_prompt_is_chunked_beside_decodes_and_steps_overlap() {
    let mut engine = engine(20, 4, 5);
    engine.submit([1, 2], up_to(5)).unwrap();
    engine.submit([3; 12], up_to(2)).unwrap();
    engine.run().unwrap();
    let toy = engine.executor();
    assert_eq!(toy.steps, [[2, 3], [1, 4], [1, 4], [1, 1], [1, 1]]);
    assert_eq!(toy.overlapped, toy.steps.len() - 1);
}

#[test]
fn constrained_steps_overlap_if_masks_may_be_late() {
    for takes_late_masks in [true, false] {
        let toy = Toy::new(20, 4, 8).with_late_masks(takes_late_masks);
        let mut engine = Engine::new(toy, EngineOptions::new()).unwrap();
        let constrained = up_to(5).with_constraint(TokenMask::all(POISON as usize));
        assert_eq!(answer(&mut engine, [1, 2], constrained).tokens, greedy(&[1, 2], 5));
        assert_eq!(engine.executor().overlapped, if takes_late_masks { 4 } else { 0 });
    }
}

#[test]
fn a_lower_priority_number_starts_sooner_but_no_fork_before_its_source() {
    let mut engine = engine(20, 1, 8);
    let mut ids = Vec::from_iter(
        [0, 1, -1, 0]
            .map(|priority| engine.submit([1, 2], up_to(2).with_priority(priority)).unwrap()),
    );
    ids.push(engine.fork(ids[1], up_to(2).with_priority(-5)).unwrap());
    let mut order = Vec::new();
    while !engine.is_idle() {
        order.extend(engine.step().unwrap().iter().map(|event| event.request()));
    }
    order.dedup();
    assert_eq!(order, [2, 0, 3, 1, 4].map(|index| ids[index]));
}

#[test]
fn an_answer_of_no_tokens_runs_its_prompt() {
    let mut engine = engine(20, 1, 8);
    let empty = answer(&mut engine, [3; 9], up_to(0));
    assert_eq!((empty.tokens, empty.outcome), (vec![], Ok(FinishReason::Length)));
    assert_eq!(answer(&mut engine, [3; 9], up_to(1)).usage.cached_tokens, 8);
}

#[test]
fn a_pool_sized_for_its_requests_runs_them_together() {
    let mut engine = engine(6, 3, 100);
    for token in 0..3 {
        engine.submit([token; 6], up_to(3)).unwrap();
    }
    engine.run().unwrap();
    assert_eq!(engine.executor().steps, [[6; 3], [1; 3], [1; 3]]);
}

#[test]
fn requests_that_each_fill_the_pool_all_end() {
    let mut engine = engine(8, 4, 7);
    let prompts = [vec![1; 2], vec![2; 3], vec![3; 1], vec![4; 31], vec![5; 32]];
    for prompt in &prompts {
        engine.submit(prompt.as_slice(), RequestOptions::new()).unwrap();
    }
    for (answer, prompt) in engine.run().unwrap().iter().zip(&prompts) {
        assert_eq!(answer.tokens, greedy(prompt, 33 - prompt.len()));
        assert_eq!(answer.outcome, Ok(FinishReason::Context));
    }
    assert_eq!(engine.statistics().preemptions, 2);
}

#[test]
fn a_request_is_cancelled_while_queued_prefilling_decoding_or_preempted() {
    let mut was_preempted = false;
    for steps in 0..20 {
        let mut engine = engine(8, 2, 3);
        engine.submit([1; 5], up_to(28)).unwrap();
        let request = engine.submit([2; 7], up_to(26)).unwrap();
        for _ in 0..steps {
            engine.step().unwrap();
        }
        was_preempted |= engine.statistics().preemptions > 0;
        engine.cancel(request).unwrap();
        assert_eq!(engine.cancel(request), Err(Error::UnknownRequest { request }));
        assert_eq!(engine.fork(request, up_to(1)), Err(Error::UnknownRequest { request }));
        let answers = engine.run().unwrap();
        assert!(greedy(&[1; 5], 28).ends_with(&answers[0].tokens));
        assert_eq!(answers[1].outcome, Ok(FinishReason::Cancelled));
        assert_eq!(engine.statistics().free_pages, 8);
    }
    assert!(was_preempted);
}

#[test]
fn an_answer_and_its_prompt_are_cached_for_the_next_turn() {
    let mut engine = engine(20, 1, 100);
    let first = answer(&mut engine, [1; 6], up_to(7));
    let second = [&[1; 6], first.tokens.as_slice(), &[2, 3]].concat();
    assert_eq!(answer(&mut engine, second, up_to(1)).usage.cached_tokens, 12);
    assert_eq!(engine.executor().steps.last().unwrap(), &[3]);
    let totals = engine.statistics();
    assert_eq!((totals.prefix_hits, totals.cached_tokens, totals.prompt_tokens), (1, 12, 21));
}

#[test]
fn requests_that_arrive_together_compute_their_common_start_once() {
    let mut engine = engine(40, 4, 16);
    for last in 0..4 {
        engine.submit([[1; 20].as_slice(), &[last]].concat(), up_to(1)).unwrap();
    }
    let cached: Vec<_> = engine.run().unwrap().iter().map(|a| a.usage.cached_tokens).collect();
    assert_eq!(cached, [0, 20, 20, 20]);
}

#[test]
fn the_same_tokens_with_another_picture_miss_from_its_page_on() {
    let mut engine = engine(20, 1, 100);
    let mut cached = |picture: &[u8]| {
        let prompt = Prompt::from([1; 13]).with_extra(Extra::new(5, "image", picture));
        answer(&mut engine, prompt, up_to(1)).usage.cached_tokens
    };
    assert_eq!([cached(b"cat"), cached(b"dog"), cached(b"cat")], [0, 4, 12]);
}

#[test]
fn forks_share_pages_without_the_prefix_cache() {
    let options = EngineOptions::new().with_prefix_cache(false);
    let mut engine = Engine::new(Toy::new(7, 3, 100), options).unwrap();
    let source = engine.submit([1; 18], up_to(3)).unwrap();
    engine.fork(source, up_to(2)).unwrap();
    engine.fork(source, up_to(2)).unwrap();
    assert_eq!(engine.run().unwrap()[2].tokens, greedy(&[1; 18], 2));
    assert_eq!(engine.executor().steps, [vec![18], vec![1; 3], vec![1; 3]]);
}

#[test]
fn pages_with_nan_are_never_cached() {
    let mut engine = engine(20, 1, 4);
    let poisoned = [1, 1, 1, 1, 1, POISON, 1, 1, 1, 1, 1, 1, 1];
    for cached_tokens in [0, 4] {
        let answer = answer(&mut engine, poisoned, up_to(5));
        assert_eq!(answer.outcome, Err(Error::InvalidLogits { tokens: 8 }));
        assert_eq!((answer.tokens.len(), answer.usage.cached_tokens), (0, cached_tokens));
        assert_eq!(engine.statistics().cached_pages, 1);
    }
}

#[test]
fn a_failed_step_ends_the_requests_in_flight_and_spares_the_others() {
    for call in 1..8 {
        let mut toy = Toy::new(8, 1, 4);
        toy.failing_call = Some(call);
        let mut engine = Engine::new(toy, EngineOptions::new()).unwrap();
        engine.submit([1; 9], up_to(9)).unwrap();
        engine.submit([1; 10], up_to(9)).unwrap();
        assert_eq!(engine.run(), Err(Error::EmptyStep));
        let answers = engine.run().unwrap();
        assert!(matches!(answers[0].outcome, Err(Error::StepFailed { .. })));
        assert_eq!(answers[1].tokens, greedy(&[1; 10], 9));
        assert_eq!(engine.statistics().free_pages, 8);
    }
}

#[test]
fn an_engine_dropped_on_another_thread_leaves_nothing_in_flight() {
    let mut toy = Toy::new(8, 1, 4);
    let mut engine = Engine::new(&mut toy, EngineOptions::new()).unwrap();
    engine.submit([1], up_to(9)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            engine.step().unwrap();
            assert_eq!(engine.executor().unread(), 1);
        });
    });
    assert_eq!(toy.unread(), 0);
}

#[test]
fn pages_are_shared_only_within_a_scope_and_a_fork_keeps_its_sources() {
    let mut engine = engine(40, 2, 100);
    let source = engine.submit([1; 9], up_to(1).with_cache_scope("ann")).unwrap();
    engine.fork(source, up_to(5)).unwrap();
    let turn = [vec![1; 9], engine.run().unwrap().remove(1).tokens].concat();
    let mut cached = |options| answer(&mut engine, turn.clone(), options).usage.cached_tokens;
    assert_eq!([up_to(1), up_to(1).with_cache_scope("bob")].map(&mut cached), [0, 0]);
    assert_eq!(cached(up_to(1).with_cache_scope("ann")), 12);
}

#[test]
fn a_short_request_runs_beside_a_long_prompt_and_ahead_of_the_next() {
    let mut engine = engine(40, 4, 8);
    engine.submit([1; 36], up_to(1)).unwrap();
    engine.submit([2; 36], up_to(1)).unwrap();
    let short = engine.submit([3; 3], up_to(1)).unwrap();
    assert_eq!(engine.step().unwrap(), []);
    assert_eq!(engine.step().unwrap().last().map(|event| event.request()), Some(short));
    assert_eq!(engine.executor().steps, [vec![8], vec![3, 5], vec![8]]);
}

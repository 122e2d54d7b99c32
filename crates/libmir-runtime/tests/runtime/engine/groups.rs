//! Layers with a window or a state, and steps of several tokens.

use libmir_runtime::kv::{CacheGroups, CacheManager, Content, Retention};
use libmir_runtime::{Engine, EngineOptions, Prompt};

use super::toy::Toy;
use super::{answer, greedy, up_to};

fn engine(retention: Retention, page_count: usize) -> Engine<Toy> {
    let groups = CacheGroups::new().with(retention, 3).unwrap();
    Engine::new(Toy::new(page_count, 2, 16).with_groups(groups), EngineOptions::new()).unwrap()
}

fn text(length: u32, seed: u32) -> Vec<u32> {
    (0..length).map(|index| (index / 2 + seed) % 11).collect()
}

#[test]
fn a_window_lets_four_whole_pages_hold_a_sequence_of_ten() {
    let answer = answer(&mut engine(Retention::Window(5), 4), text(30, 0), up_to(11));
    assert_eq!(answer.tokens, greedy(&text(30, 0), 11));
}

#[test]
fn the_end_of_the_last_turn_outlasts_what_lies_behind_other_windows() {
    let mut engine = engine(Retention::Window(3), 13);
    let first = answer(&mut engine, text(22, 0), up_to(12));
    // This one passes through as many blocks as the pool has left beside the first's.
    answer(&mut engine, text(36, 1), up_to(1));
    let mut cached = |prompt| answer(&mut engine, prompt, up_to(1)).usage.cached_tokens;
    assert_eq!(cached([text(22, 0), first.tokens, vec![1]].concat()), 32);
    assert_eq!(cached(text(22, 0)), 20);
}

#[test]
fn a_state_is_cached_at_the_end_of_a_prompt_at_a_branch_point_and_where_prompts_have_parted() {
    let mut engine = engine(Retention::State, 200);
    let mut cached = |prompt: Prompt| answer(&mut engine, prompt, up_to(2)).usage.cached_tokens;
    let parting = |at, last| Prompt::from([text(at, 0), vec![last; 20]].concat());
    assert_eq!(cached(Prompt::from(text(38, 0)).with_branch_point(5)), 0);
    assert_eq!(cached(text(38, 0).into()), 20);
    assert_eq!(cached([text(30, 0), vec![11; 3]].concat().into()), 20);
    assert_eq!(cached(parting(6, 11)), 4);
    assert_eq!([cached(parting(14, 11)), cached(parting(14, 10))], [4, 12]);
}

#[test]
fn a_prompt_that_stops_for_a_snapshot_leaves_the_rest_of_the_step_to_others() {
    let mut engine = engine(Retention::State, 200);
    for seed in 0..2 {
        engine.submit(text(21, seed), up_to(1)).unwrap();
    }
    engine.run().unwrap();
    assert_eq!(engine.executor().steps[0], [4, 4]);
}

#[test]
fn a_fork_copies_a_state_without_the_prefix_cache() {
    let toy =
        Toy::new(200, 2, 16).with_groups(CacheGroups::new().with(Retention::State, 3).unwrap());
    let mut engine = Engine::new(toy, EngineOptions::new().with_prefix_cache(false)).unwrap();
    let source = engine.submit(text(11, 0), up_to(3)).unwrap();
    engine.fork(source, up_to(3)).unwrap();
    let fork = engine.run().unwrap().remove(1);
    assert_eq!((fork.usage.cached_tokens, fork.tokens), (10, greedy(&text(11, 0), 3)));
}

#[test]
fn a_sequence_that_computes_cached_pages_again_holds_the_cached_ones() {
    let groups = CacheGroups::new().with(Retention::Window(3), 1).unwrap();
    let (mut cache, tokens) = (CacheManager::new(4, 6, groups).unwrap(), text(12, 0));
    let mut run = |length: usize| {
        let mut lease = cache.start();
        cache.grow(&mut lease, length).unwrap();
        cache.commit(&mut lease, Content::new(&tokens[..length], &[])).unwrap();
        lease
    };
    let (mut first, mut second) = (run(8), run(12));
    cache.release(&mut first).unwrap();
    // Other traffic takes every block that is free.
    let mut other = cache.start();
    while cache.grow(&mut other, 4).is_ok() {}
    cache.release(&mut second).unwrap();
    assert_eq!(cache.find(Content::new(&tokens, &[])).unwrap().0.token_count(), 12);
}

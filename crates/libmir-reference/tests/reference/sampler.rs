use std::collections::BTreeSet;

use libmir_reference::{best_candidates, choose_token};
use libmir_runtime::backend::{NO_TOKEN, Sampling, SamplingLogits};
use proptest::prelude::*;

const MASKED: f32 = f32::NEG_INFINITY;

fn sample(temperature: f32, top_k: usize, top_p: f32) -> SamplingLogits {
    SamplingLogits::Sample(Sampling::new(temperature, top_k, top_p, 42).unwrap())
}

/// The tokens that come up at 500 positions.
fn drawn(logits: &[f32], policy: SamplingLogits) -> Vec<u32> {
    let tokens: BTreeSet<_> = (0..500).map(|at| choose_token(logits, policy, at)).collect();
    tokens.into_iter().collect()
}

#[test]
fn ties_go_to_the_lowest_id() {
    let greedy = [SamplingLogits::None, SamplingLogits::Full, SamplingLogits::TopK { k: 3 }];
    for policy in greedy.into_iter().chain([sample(1.0, 1, 1.0), sample(0.0, 0, 1.0)]) {
        assert_eq!(drawn(&[1.0, 3.0, 3.0, 2.0], policy), [1]);
        assert_eq!(drawn(&[-1.0, -0.0, 0.0], policy), [1]);
    }
    assert_eq!(drawn(&[1.0, 1.0, 2.0, 1.0], sample(1.0, 2, 1.0)), [0, 2]);
}

#[test]
fn the_best_token_survives_extreme_settings() {
    for policy in [sample(1.0, 0, 0.0), sample(1.0, 0, 1e-30), sample(1e-45, 0, 1.0)] {
        assert_eq!(drawn(&[0.0, 4.999, 5.0, MASKED], policy), [2]);
    }
    assert_eq!(drawn(&[0.0, f32::INFINITY, 5.0], sample(1.0, 0, 1.0)), [1]);
}

#[test]
fn masked_tokens_never_appear() {
    let logits = [MASKED, 0.5, MASKED, 0.0, MASKED];
    for policy in [sample(1.0, 0, 1.0), sample(1.0, 1000, 1.0), sample(f32::MAX, 4, 1.0)] {
        assert_eq!(drawn(&logits, policy), [1, 3]);
    }
    assert_eq!(best_candidates(&logits, 4).len(), 2);
}

#[test]
fn top_p_is_a_share_of_what_top_k_kept() {
    let logits = [0.1_f32, 0.4, 0.2, 0.3].map(f32::ln);
    assert_eq!(drawn(&logits, sample(1.0, 0, 0.5)), [1, 3]);
    assert_eq!(drawn(&logits, sample(1.0, 0, 0.75)), [1, 2, 3]);
    assert_eq!(drawn(&logits, sample(1.0, 2, 0.5)), [1]);
    assert_eq!(drawn(&[0.0; 4], sample(1.0, 0, 0.5)), [0, 1]);
}

#[test]
fn min_p_follows_the_temperature_and_precedes_top_p() {
    let logits = [0.1_f32, 0.4, 0.2, 0.3].map(f32::ln);
    let with_min_p = |temperature, top_p, min_p| {
        Sampling::new(temperature, 0, top_p, 42).unwrap().with_min_p(min_p).unwrap().into()
    };
    assert_eq!(drawn(&logits, with_min_p(1.0, 1.0, 0.4)), [1, 2, 3]);
    assert_eq!(drawn(&logits, with_min_p(0.5, 1.0, 0.4)), [1, 3]);
    assert_eq!(drawn(&logits, with_min_p(1.0, 0.75, 0.4)), [1, 3]);
    assert_eq!(drawn(&[2.0, 1.9, 2.0], with_min_p(1.0, 1.0, 1.0)), [0, 2]);
}

#[test]
fn tokens_come_up_as_often_as_the_temperature_says() {
    let logits = [1.0_f32, 4.0, 9.0, 16.0].map(f32::ln);
    let mut counts = [0_u32; 4];
    for position in 0..10_000 {
        counts[choose_token(&logits, sample(2.0, 0, 1.0), position) as usize] += 1;
    }
    for (count, expected) in counts.into_iter().zip([1000, 2000, 3000, 4000]) {
        assert!(count.abs_diff(expected) < 200, "{counts:?}");
    }
}

#[test]
fn invalid_logits_give_no_token() {
    for logits in [[1.0, f32::NAN], [MASKED; 2], [f32::INFINITY, MASKED]] {
        assert_eq!(drawn(&logits, SamplingLogits::None), [NO_TOKEN]);
        assert_eq!(drawn(&logits, sample(1.0, 0, 0.9)), [NO_TOKEN]);
        assert_eq!(best_candidates(&logits, 2), []);
    }
}

proptest! {
    #[test]
    fn candidates_are_the_start_of_a_stable_sort(
        levels in prop::collection::vec(-4_i8..4, 1..100),
        count in 0_usize..120,
    ) {
        let logits: Vec<f32> = levels.iter().copied().map(f32::from).collect();
        let mut expected: Vec<u32> = (0..levels.len() as u32).collect();
        expected.sort_by_key(|&token| -levels[token as usize]);
        expected.truncate(count);
        let best = best_candidates(&logits, count);
        let tokens: Vec<_> = best.iter().map(|candidate| candidate.token).collect();
        prop_assert_eq!(tokens, expected);
    }
}

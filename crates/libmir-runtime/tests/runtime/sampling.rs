use libmir_runtime::backend::{Penalties, Sampling, SamplingLogits};
use proptest::prelude::*;

fn seeded(seed: u64) -> Sampling {
    Sampling::new(1.0, 0, 1.0, seed).unwrap()
}

#[test]
fn settings_out_of_range_are_refused() {
    for temperature in [-0.1, f32::NAN, f32::INFINITY] {
        assert!(Sampling::new(temperature, 0, 1.0, 0).is_err());
    }
    for top_p in [-0.1, 1.1, f32::NAN] {
        assert!(Sampling::new(1.0, 0, top_p, 0).is_err());
    }
}

#[test]
fn settings_that_leave_one_token_take_the_greedy_path() {
    for (temperature, top_k, top_p) in [(0.0, 0, 1.0), (-0.0, 5, 0.5), (1.0, 1, 1.0), (1.0, 0, 0.0)]
    {
        let sampling = Sampling::new(temperature, top_k, top_p, 0).unwrap();
        assert_eq!(SamplingLogits::from(sampling), SamplingLogits::None);
    }
    assert_eq!(SamplingLogits::from(seeded(1)), SamplingLogits::Sample(seeded(1)));
}

#[test]
fn draws_are_uniform_over_positions_and_over_seeds() {
    let over_positions: fn(usize) -> f32 = |position| seeded(0).draw(position);
    for draw in [over_positions, |seed| seeded(seed as u64).draw(7)] {
        let mut counts = [0; 10];
        (0..20_000).for_each(|index| counts[(f64::from(draw(index)) * 10.0) as usize] += 1);
        assert!(counts.iter().all(|count| (1800..2200).contains(count)), "{counts:?}");
    }
}

proptest! {
    #[test]
    fn a_draw_depends_on_seed_and_position_alone(
        seed: u64,
        position: usize,
        temperature in 0.0..4f32,
        top_k in 0..100usize,
    ) {
        let draw = Sampling::new(temperature, top_k, 0.5, seed)?.draw(position);
        prop_assert!((0.0..1.0).contains(&draw));
        prop_assert_eq!(draw, seeded(seed).draw(position));
    }
}

#[test]
fn penalties_and_min_p_are_checked() {
    for (repetition, presence, frequency) in
        [(0.0, 0.0, 0.0), (f32::INFINITY, 0.0, 0.0), (1.0, f32::NAN, 0.0), (1.0, 0.0, f32::NAN)]
    {
        assert!(Penalties::new(repetition, presence, frequency).is_err());
    }
    assert!(Penalties::new(1.0, -0.0, 0.0).unwrap().is_neutral());
    assert!(!Penalties::new(1.0, 0.0, -2.0).unwrap().is_neutral());
    for min_p in [-0.1, 1.1, f32::NAN] {
        assert!(Sampling::new(1.0, 0, 1.0, 0).unwrap().with_min_p(min_p).is_err());
    }
}

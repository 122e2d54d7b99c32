use libmir_reference::{adjust_logits, apply_mask, choose_token, log_probabilities};
use libmir_runtime::backend::{NO_TOKEN, Penalties, SamplingLogits, TokenMask};

#[test]
fn repetition_covers_the_prompt_and_the_other_penalties_do_not() {
    let mut logits = [4.0, -4.0, 4.0, -4.0, 4.0];
    let penalties = Penalties::new(2.0, 0.5, 0.25).unwrap();
    adjust_logits(&mut logits, penalties, &[], &[0, 0, 1, 2, 2, 3, 3, 9, NO_TOKEN], 4);
    assert_eq!(logits, [2.0, -8.0, 1.25, -9.0, 4.0]);
}

#[test]
fn a_mask_hides_the_best_token_but_never_nan() {
    let choose = |mut logits: [f32; 3], mask: &TokenMask| {
        apply_mask(&mut logits, mask);
        choose_token(&logits, SamplingLogits::None, 0)
    };
    let mut mask = TokenMask::all(3);
    mask.forbid(1);
    assert_eq!(choose([1.0, 3.0, 2.0], &mask), 2);
    assert_eq!(choose([1.0, f32::NAN, 2.0], &mask), NO_TOKEN);
    assert_eq!(choose([1.0, 3.0, 2.0], &TokenMask::none(3)), NO_TOKEN);
}

#[test]
fn log_probabilities_are_normalized_and_best_first() {
    let logits = [0.1_f32, 0.4, 0.0, 0.5].map(|probability| probability.ln() + 3.0);
    let figures = log_probabilities(&logits, 0, 2).unwrap();
    assert!((figures.chosen.exp() - 0.1).abs() < 1e-6);
    assert_eq!(figures.top.iter().map(|best| best.token).collect::<Vec<_>>(), [3, 1]);
    assert!((figures.top[1].log_probability.exp() - 0.4).abs() < 1e-6);
    assert_eq!(log_probabilities(&logits, NO_TOKEN, 2), None);
    assert_eq!(log_probabilities(&[1.0, f32::NAN], 0, 2), None);
}

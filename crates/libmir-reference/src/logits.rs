//! What is done with a row of logits before and after the draw, on the host.

use std::collections::HashMap;

use libmir_runtime::backend::{Bias, LogProbabilities, Penalties, TokenLogProbability, TokenMask};

use crate::sampler::best_candidates;

/// Follows the rule of [`Penalties`], up to the mask, for a sequence of `tokens` of which the first
/// `prompt_length` are its prompt. Tokens that have no logit are ignored.
pub fn adjust_logits(
    logits: &mut [f32],
    penalties: Penalties,
    biases: &[Bias],
    tokens: &[u32],
    prompt_length: usize,
) {
    let (prompt, answer) = tokens.split_at(prompt_length.min(tokens.len()));
    let applies = |bias: &&Bias| bias.applies_at(answer.len()) && tokens.ends_with(bias.prefix());
    let (finite, absolute): (Vec<_>, Vec<_>) =
        biases.iter().filter(applies).partition(|bias| bias.value().is_finite());

    for bias in &finite {
        change(logits, bias.token(), |logit| logit + bias.value());
    }
    for token in count(prompt).into_keys() {
        let boost = penalties.prompt_boost();
        change(logits, token, |logit| if logit > 0.0 { logit * boost } else { logit / boost });
    }
    for token in count(tokens).into_keys() {
        let factor = penalties.repetition();
        change(logits, token, |logit| if logit > 0.0 { logit / factor } else { logit * factor });
    }
    for (token, count) in count(answer) {
        let loss = penalties.presence() + penalties.frequency() * count as f32;
        change(logits, token, |logit| logit - loss);
    }
    for bias in &finite {
        change(logits, bias.token(), |logit| logit + logit.abs() * bias.growth_at(answer.len()));
    }

    let valued = |value| absolute.iter().filter(move |it| it.value() == value).map(|it| it.token());
    let banned = repeats(tokens, tokens, penalties.no_repeat_ngram())
        .chain(repeats(prompt, tokens, penalties.no_prompt_ngram()))
        .chain(valued(f32::NEG_INFINITY));
    banned.for_each(|token| set(logits, token, f32::NEG_INFINITY));
    valued(f32::INFINITY).for_each(|token| set(logits, token, f32::MAX));
}

fn count(tokens: &[u32]) -> HashMap<u32, usize> {
    let mut counts = HashMap::new();
    tokens.iter().for_each(|&token| *counts.entry(token).or_default() += 1);
    counts
}

/// The tokens after which `tokens` would end in a run of `size` that `source` holds.
fn repeats(source: &[u32], tokens: &[u32], size: usize) -> impl Iterator<Item = u32> {
    let runs = (size > 0).then(|| source.windows(size)).into_iter().flatten();
    runs.filter(move |run| tokens.ends_with(&run[..size - 1])).map(move |run| run[size - 1])
}

/// Changes a finite logit, which stays finite.
fn change(logits: &mut [f32], token: u32, new: impl Fn(f32) -> f32) {
    if let Some(logit) = logits.get_mut(token as usize).filter(|logit| logit.is_finite()) {
        *logit = new(*logit).clamp(f32::MIN, f32::MAX);
    }
}

/// NaN stays, so that nothing hides a broken row.
fn set(logits: &mut [f32], token: u32, value: f32) {
    if let Some(logit) = logits.get_mut(token as usize).filter(|logit| !logit.is_nan()) {
        *logit = value;
    }
}

/// Sets the logits of the tokens that are not allowed to negative infinity. NaN stays, so that a
/// mask never hides a broken row.
pub fn apply_mask(logits: &mut [f32], allowed: &TokenMask) {
    for (logit, token) in logits.iter_mut().zip(0..) {
        if !allowed.allows(token) && !logit.is_nan() {
            *logit = f32::NEG_INFINITY;
        }
    }
}

/// The log-softmax of `logits` at the `chosen` token, and at the [best](best_candidates) `count`.
///
/// There is none if the row is invalid, or has no such token.
pub fn log_probabilities(logits: &[f32], chosen: u32, count: usize) -> Option<LogProbabilities> {
    let candidates = best_candidates(logits, count.max(1));
    let best = f64::from(candidates.first()?.logit);
    // `min` turns the NaN of an infinite logit less itself into 0.
    let gap = |logit: f32| (f64::from(logit) - best).min(0.0);
    let log_total = logits.iter().map(|&logit| gap(logit).exp()).sum::<f64>().ln();
    let normalize = |logit| (gap(logit) - log_total) as f32;
    let top = candidates.iter().take(count).map(|candidate| TokenLogProbability {
        token: candidate.token,
        log_probability: normalize(candidate.logit),
    });
    Some(LogProbabilities::new(normalize(*logits.get(chosen as usize)?), top.collect()))
}

//! What is done with a row of logits before and after the draw, on the host.

use std::collections::HashMap;

use libmir_runtime::backend::{LogProbabilities, Penalties, TokenLogProbability, TokenMask};

use crate::best_candidates;

/// Applies the rule of [`Penalties`] for a sequence of `tokens`, of which the first
/// `prompt_length` are its prompt. Tokens that have no logit are ignored.
pub fn apply_penalties(
    logits: &mut [f32],
    penalties: Penalties,
    tokens: &[u32],
    prompt_length: usize,
) {
    let mut counts = HashMap::<u32, usize>::new();
    for (position, &token) in tokens.iter().enumerate() {
        *counts.entry(token).or_default() += usize::from(position >= prompt_length);
    }
    let repetition = penalties.repetition();
    for (token, count) in counts {
        let Some(logit) = logits.get_mut(token as usize) else { continue };
        *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
        if count > 0 {
            *logit -= penalties.presence() + penalties.frequency() * count as f32;
        }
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

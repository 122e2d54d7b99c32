//! The sampling rule of [`Sampling`], on the host.

use std::cmp::Ordering;

use libmir_runtime::backend::{Candidate, NO_TOKEN, Sampling, SamplingLogits};

/// The best `count` tokens: by logit descending, and then by id.
///
/// Tokens masked with negative infinity are left out. A row that holds NaN or no finite logit has
/// no candidates.
pub fn best_candidates(logits: &[f32], count: usize) -> Vec<Candidate> {
    if logits.iter().any(|logit| logit.is_nan()) || !logits.iter().any(|logit| logit.is_finite()) {
        return Vec::new();
    }
    let mut candidates: Vec<_> = (logits.iter().zip(0..))
        .filter(|&(&logit, _)| logit > f32::NEG_INFINITY)
        .map(|(&logit, token)| Candidate { token, logit })
        .collect();
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, best_first);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(best_first);
    candidates
}

/// The token that follows `position` tokens, or [`NO_TOKEN`] if the logits hold NaN or no finite
/// value.
pub fn choose_token(logits: &[f32], policy: SamplingLogits, position: usize) -> u32 {
    let chosen = match policy {
        SamplingLogits::Sample(sampling) if !sampling.is_greedy() => {
            draw(logits, sampling, position)
        }
        _ => best_candidates(logits, 1).pop(),
    };
    chosen.map_or(NO_TOKEN, |candidate| candidate.token)
}

fn draw(logits: &[f32], sampling: Sampling, position: usize) -> Option<Candidate> {
    let count = if sampling.top_k() == 0 { logits.len() } else { sampling.top_k() };
    let candidates = best_candidates(logits, count);
    let best = f64::from(candidates.first()?.logit);
    let running_sums: Vec<f64> = (candidates.iter())
        // `min` turns the NaN of an infinite logit less itself into 0.
        .map(|candidate| (f64::from(candidate.logit) - best).min(0.0))
        .map(|gap| (gap / f64::from(sampling.temperature())).exp())
        .take_while(|&weight| weight >= f64::from(sampling.min_p()))
        .scan(0.0, |sum, weight| {
            *sum += weight;
            Some(*sum)
        })
        .collect();
    let needed = f64::from(sampling.top_p()) * running_sums.last()?;
    let kept = running_sums.iter().find(|&&sum| sum >= needed)?;
    let target = f64::from(sampling.draw(position)) * kept;
    running_sums.iter().position(|&sum| sum > target).map(|index| candidates[index])
}

/// Not `total_cmp`, under which the two zeros would not tie.
fn best_first(left: &Candidate, right: &Candidate) -> Ordering {
    let by_logit = right.logit.partial_cmp(&left.logit).unwrap_or(Ordering::Equal);
    by_logit.then(left.token.cmp(&right.token))
}

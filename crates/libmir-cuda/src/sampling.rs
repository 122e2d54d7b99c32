//! Translates the runtime's sampling policies to the sampler kernel, and its results back.

use libmir_runtime::backend::{Candidate, LogProbabilities, SamplingLogits, TokenLogProbability};
use mircuda_ops::SamplerRow;

use crate::{Error, Result};

/// The settings that sample the token after `position` tokens.
pub(crate) fn sampler_row(policy: SamplingLogits, position: usize) -> Result<SamplerRow> {
    policy.check()?;
    Ok(match policy {
        SamplingLogits::None | SamplingLogits::Full => SamplerRow::greedy(),
        SamplingLogits::TopK { k } => SamplerRow::candidates(k),
        SamplingLogits::Sample(settings) => SamplerRow::draw(
            settings.temperature(),
            settings.top_k(),
            settings.top_p(),
            settings.draw(position),
        )
        .with_min_p(settings.min_p()),
        other => return Err(Error::unsupported(other)),
    })
}

/// How many candidates the kernel lists for a row of `vocabulary` logits.
pub(crate) fn candidate_count(policy: SamplingLogits, vocabulary: usize) -> usize {
    if let SamplingLogits::TopK { k } = policy { k.min(vocabulary) } else { 0 }
}

/// Leaves out the tokens that are masked with negative infinity.
pub(crate) fn unmasked(listed: &[Candidate]) -> Vec<Candidate> {
    listed.iter().copied().filter(|candidate| candidate.logit > f32::NEG_INFINITY).collect()
}

/// A scorer's results for one row, unless the row failed.
pub(crate) fn log_probabilities(chosen: f32, best: &[Candidate]) -> Option<LogProbabilities> {
    let entry = |Candidate { token, logit }| TokenLogProbability { token, log_probability: logit };
    let top = || unmasked(best).into_iter().map(entry).collect();
    (!chosen.is_nan()).then(|| LogProbabilities::new(chosen, top()))
}

//! From logits to tokens: penalties and masks, the choice itself, and log-probabilities.

mod adjuster;
mod sampler;
mod scorer;

pub use adjuster::{Adjuster, AdjusterOperands, AdjustmentRow, MAX_BIASES, TokenBias};
use mircuda::{Stream, bf16};
pub use mircuda_types::{Candidate, MAX_CANDIDATES, NO_TOKEN};
pub use sampler::{Sampler, SamplerOperands, SamplerRow};
pub use scorer::{ScoreRow, Scorer, ScorerOperands};

use crate::check::{self, Operand};
use crate::{Result, params};

const THREADS: u32 = 1024;
/// The tokens that a block reads with 16 bytes a thread.
const SLICE_TOKENS: u32 = THREADS * 8;
/// See `kernels/sampling/histogram.cuh`.
const HISTOGRAM_BYTES: u32 = THREADS * 12 * 4;

/// Checks that `logits` has `rows` rows, each of at least `vocabulary`.
fn logit_rows(
    stream: &Stream,
    logits: &Operand<bf16>,
    rows: u32,
    vocabulary: usize,
) -> Result<params::LogitRows> {
    let stride = logits.rows(rows)?;
    check::at_most("the vocabulary", vocabulary, stride as usize)?;
    let vocabulary = check::count("the vocabulary", vocabulary)?;
    Ok(params::LogitRows { values: stream.pointer(logits.1)?, stride, vocabulary })
}

use std::time::Duration;

pub use mircuda_types::Candidate;

/// A token with the natural logarithm of its probability.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct TokenLogProbability {
    /// The token's id.
    pub token: u32,
    /// At most 0.
    pub log_probability: f32,
}

/// The model's own distribution over the sampled vocabulary: before penalties, mask and
/// temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct LogProbabilities {
    /// That of the token that was chosen.
    pub chosen: f32,
    /// The best tokens, best first.
    pub top: Vec<TokenLogProbability>,
}

impl LogProbabilities {
    /// Gathers the figures of one position.
    pub fn new(chosen: f32, top: Vec<TokenLogProbability>) -> Self {
        Self { chosen, top }
    }

    /// Those of a token that cannot be sampled, or follows invalid logits: negative infinity.
    pub fn impossible() -> Self {
        Self::new(f32::NEG_INFINITY, Vec::new())
    }
}

/// A draft that was the very token which its sequence's settings chose.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct AcceptedDraft {
    /// The token.
    pub token: u32,
    /// Present if the sequence asked for them.
    pub log_probabilities: Option<LogProbabilities>,
}

/// What a step produced, in the order of its sequences. A back end fills in the default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct StepOutput {
    /// The drafts that each sequence gained, ahead of its entry in `tokens`. It may be empty if none
    /// had any.
    pub accepted: Vec<Vec<AcceptedDraft>>,
    /// Each sequence's next token, which has not run yet, or [`NO_TOKEN`](super::NO_TOKEN).
    pub tokens: Vec<u32>,
    /// Each sequence's best tokens, best first, after its penalties and mask. Empty unless it asked
    /// for [`SamplingLogits::TopK`](super::SamplingLogits::TopK).
    pub candidates: Vec<Vec<Candidate>>,
    /// Each sequence's log-probabilities, if it asked for them and has a token.
    pub log_probabilities: Vec<Option<LogProbabilities>>,
    /// The figures of each sequence's [scored](super::SequenceStep::scored) tokens. It may be empty if none
    /// had any.
    pub scores: Vec<Vec<LogProbabilities>>,
    /// The rows that were [asked for](super::Step::rows_read), row-major: the first sequence's hidden
    /// states, then its logits, and so on.
    pub values: Vec<f32>,
    /// How long it ran, if that is known. An engine weighs its drafts against this.
    pub duration: Option<Duration>,
}

/// Outputs are equal however long they took.
impl PartialEq for StepOutput {
    fn eq(&self, other: &Self) -> bool {
        let Self { accepted, tokens, candidates, log_probabilities, scores, values, duration: _ } =
            self;
        (accepted, tokens, candidates) == (&other.accepted, &other.tokens, &other.candidates)
            && (log_probabilities, scores, values)
                == (&other.log_probabilities, &other.scores, &other.values)
    }
}

/// One guess of an executor's own drafter.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    /// The token.
    pub token: u32,
    /// The logits that it was chosen from: one for each row of the head of a checkpoint's drafter, or else none.
    pub logits: Vec<f32>,
}

/// One of the best next tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token's id.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
}

/// A token with the natural logarithm of its probability.
#[derive(Clone, Copy, Debug, PartialEq)]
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
}

/// What a step produced, in the order of its sequences. A back end fills in the default.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepOutput {
    /// Each sequence's next token, or [`NO_TOKEN`](super::NO_TOKEN).
    pub tokens: Vec<u32>,
    /// Each sequence's best tokens, best first, after its penalties and mask. Empty unless it asked
    /// for [`SamplingLogits::TopK`](super::SamplingLogits::TopK).
    pub candidates: Vec<Vec<Candidate>>,
    /// Each sequence's log-probabilities, if it asked for them and has a token.
    pub log_probabilities: Vec<Option<LogProbabilities>>,
    /// The rows that the step's [`Readback`](super::Readback) asked for, row-major.
    pub values: Vec<f32>,
}

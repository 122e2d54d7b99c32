use uuid::Uuid;

use super::SamplingLogits;
use crate::kv::BlockTable;

/// A sequence's new tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input<'a> {
    /// Tokens from the host: a chunk of a prompt, or one token to decode.
    Tokens(&'a [u32]),
    /// The token that the previous step sampled for this sequence, whether or not it has been read.
    Sampled,
}

impl Input<'_> {
    /// The number of tokens.
    pub fn rows(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Sampled => 1,
        }
    }
}

/// One sequence's part in a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SequenceStep<'a> {
    /// Names the sequence from step to step.
    pub id: Uuid,
    /// The new tokens.
    pub input: Input<'a>,
    /// The sequence's pages. Its token count includes the new tokens.
    pub table: &'a BlockTable,
    /// How the next token is chosen.
    pub sampling: SamplingLogits,
}

impl<'a> SequenceStep<'a> {
    /// Runs `input` as the last tokens of `table`.
    pub fn new(
        id: Uuid,
        input: Input<'a>,
        table: &'a BlockTable,
        sampling: SamplingLogits,
    ) -> Self {
        Self { id, input, table, sampling }
    }

    /// The number of new tokens.
    pub fn rows(&self) -> usize {
        self.input.rows()
    }

    /// The position of the first new token: the number of tokens already in the cache.
    pub fn first_position(&self) -> usize {
        self.table.token_count().saturating_sub(self.rows())
    }
}

/// Which of a sequence's new tokens are read back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Positions {
    /// The last one.
    Last,
    /// All of them.
    All,
}

/// What a step copies to [`StepOutput::values`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readback {
    /// No values.
    #[default]
    Nothing,
    /// Rows of logits, softcapped where the model says so.
    Logits(Positions),
    /// Rows of hidden states, after the final norm.
    Hidden(Positions),
}

/// One pass through the model. Prefill chunks and decode rows may be mixed.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    /// The sequences, each at most once.
    pub sequences: &'a [SequenceStep<'a>],
    /// What is read back beside the tokens.
    pub readback: Readback,
}

impl<'a> Step<'a> {
    /// A step that reads back tokens and candidates alone.
    pub fn new(sequences: &'a [SequenceStep<'a>]) -> Self {
        Self { sequences, readback: Readback::Nothing }
    }

    /// Sets [`readback`](Self::readback).
    #[must_use]
    pub fn with_readback(self, readback: Readback) -> Self {
        Self { readback, ..self }
    }

    /// The number of new tokens in all sequences.
    pub fn rows(&self) -> usize {
        self.sequences.iter().map(SequenceStep::rows).sum()
    }
}

/// One of the best next tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token's id.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
}

/// What a step produced, in the order of its sequences.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepOutput {
    /// Each sequence's next token, or [`NO_TOKEN`](super::NO_TOKEN).
    pub tokens: Vec<u32>,
    /// Each sequence's best tokens, best first. Empty unless it asked for [`SamplingLogits::TopK`].
    pub candidates: Vec<Vec<Candidate>>,
    /// The rows that the step's [`Readback`] asked for, row-major.
    pub values: Vec<f32>,
}

impl StepOutput {
    /// Gathers a step's results.
    pub fn new(tokens: Vec<u32>, candidates: Vec<Vec<Candidate>>, values: Vec<f32>) -> Self {
        Self { tokens, candidates, values }
    }
}

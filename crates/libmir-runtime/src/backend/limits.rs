use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::{
    EmbeddingSpan, Input, MAX_CANDIDATES, SequenceStep, SessionOptions, Step, TokenMask,
    check_biases,
};
use crate::error::{Error, Result, check_positive, check_setting};
use crate::kv::KvElement;

/// What a session can run: its options, narrowed by its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Token ids that the model has, and the length of a row of logits.
    pub vocabulary: usize,
    /// Ids from here on are never sampled. At most `vocabulary`.
    pub sampled_vocabulary: usize,
    /// The length of a row of hidden states.
    pub hidden_size: usize,
    /// The longest sequence.
    pub max_context: usize,
    /// Tokens in a KV page.
    pub page_size: usize,
    /// Pages in the KV pool.
    pub page_count: usize,
    /// The most sequences in a step.
    pub max_sequences: usize,
    /// The most new tokens in a step.
    pub max_rows: usize,
    /// The number type of stored keys and values.
    pub kv_element: KvElement,
    /// Whether a sequence's logits are the same to the bit however it is batched and chunked.
    pub deterministic: bool,
}

impl Limits {
    /// Checks `options`, and narrows them to a model of these sizes.
    pub fn new(
        options: &SessionOptions,
        vocabulary: usize,
        hidden_size: usize,
        model_context: usize,
    ) -> Result<Self> {
        options.check()?;
        check_positive("the vocabulary", vocabulary)?;
        check_positive("the hidden size", hidden_size)?;
        check_positive("the model's context", model_context)?;
        Ok(Self {
            vocabulary,
            sampled_vocabulary: options.sampled_vocabulary.unwrap_or(vocabulary).min(vocabulary),
            hidden_size,
            max_context: options.max_context.min(model_context),
            page_size: options.page_size,
            page_count: options.page_count,
            max_sequences: options.max_sequences,
            max_rows: options.max_rows,
            kv_element: options.kv_element,
            deterministic: options.deterministic,
        })
    }

    /// All the checks of a step that need no state. Every back end runs them before any work.
    pub fn check_step(&self, step: &Step) -> Result<()> {
        let (sequences, rows) = (step.sequences.len(), step.rows());
        if sequences == 0 {
            return Err(Error::EmptyStep);
        }
        if sequences > self.max_sequences {
            return Err(Error::TooManySequences { sequences, max_sequences: self.max_sequences });
        }
        let mut seen = FxHashSet::with_capacity_and_hasher(sequences, FxBuildHasher);
        for sequence in step.sequences {
            if !seen.insert(sequence.id.as_u128()) {
                return Err(Error::DuplicateSequence { id: sequence.id });
            }
            self.check_sequence(sequence)?;
        }
        if rows > self.max_rows {
            return Err(Error::TooManyRows { rows, max_rows: self.max_rows });
        }
        Ok(())
    }

    /// Checks that there are tokens, that they fit in the context, and that the model has each.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Err(Error::EmptyInput);
        }
        self.check_context(tokens.len())?;
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(&token) => Err(Error::TokenOutOfRange { token, vocabulary: self.vocabulary }),
            None => Ok(()),
        }
    }

    /// Checks that `spans` lie in order among the given `positions`, and that each fits in a step.
    pub(crate) fn check_spans(
        &self,
        spans: &[EmbeddingSpan],
        positions: Range<usize>,
    ) -> Result<()> {
        let mut free = positions;
        for span in spans {
            let (Range { start, end }, max_rows) = (span.positions(), self.max_rows);
            if start >= end || start < free.start || end > free.end {
                return Err(span.refusal(format_args!("it must be a run within tokens {free:?}")));
            }
            if end - start > max_rows {
                return Err(Error::SpanTooLong { rows: end - start, max_rows });
            }
            free.start = end;
        }
        Ok(())
    }

    /// Checks that a sequence of this many tokens fits in the context.
    pub fn check_context(&self, tokens: usize) -> Result<()> {
        if tokens > self.max_context {
            return Err(Error::ContextExceeded { tokens, max_context: self.max_context });
        }
        Ok(())
    }

    /// Checks that the pool has this page.
    pub fn check_page(&self, page: u32) -> Result<()> {
        if page as usize >= self.page_count {
            return Err(Error::PageOutOfRange { page, page_count: self.page_count });
        }
        Ok(())
    }

    /// Checks that the mask covers the sampled vocabulary exactly.
    pub(crate) fn check_mask(&self, mask: &TokenMask) -> Result<()> {
        let (covered, vocabulary) = (mask.vocabulary(), self.sampled_vocabulary);
        if covered != vocabulary {
            return Err(Error::MaskVocabulary { covered, vocabulary });
        }
        Ok(())
    }

    fn check_sequence(&self, sequence: &SequenceStep) -> Result<()> {
        let (tokens, rows) = (sequence.table.token_count(), sequence.rows());
        self.check_context(tokens)?;
        if let Input::Tokens(tokens) = sequence.input {
            self.check_tokens(tokens)?;
        }
        if tokens < rows {
            return Err(Error::TokensNotCounted { tokens, rows });
        }
        self.check_spans(sequence.spans, tokens - rows..tokens)?;
        sequence.table.check(self.page_size, self.page_count)?;
        check_biases(sequence.biases, self.vocabulary)?;
        sequence.allowed.map_or(Ok(()), |mask| self.check_mask(mask))?;
        sequence.log_probabilities.map_or(Ok(()), check_log_probabilities)?;
        sequence.sampling.check()
    }
}

pub(crate) fn check_log_probabilities(count: usize) -> Result<()> {
    check_setting("log_probabilities", count, count <= MAX_CANDIDATES, "from 0 to 256")
}

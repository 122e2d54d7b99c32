use libmir_runtime::backend::{
    Limits, MAX_BIAS_PREFIX_TOKENS, MAX_BIASES, SequenceStep, Step, TokenMask,
};
use mircuda::Stream;
use mircuda_ops::{AdjustmentRow, ScoreRow, StagedBuffer, TokenBias};

use crate::backend::CudaBackend;
use crate::error::{Error, Result};

/// The biases, penalties, masks and log-probabilities of a step. One with none neither uploads them nor
/// launches their kernels.
#[derive(Debug)]
pub(super) struct Adjustments {
    pub rows: StagedBuffer<AdjustmentRow>,
    pub scores: StagedBuffer<ScoreRow>,
    /// These three list what the sequences have, in order.
    pub masks: StagedBuffer<u32>,
    pub biases: StagedBuffer<TokenBias>,
    pub prefixes: StagedBuffer<u32>,
    mask_words: usize,
}

impl Adjustments {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (pool, stream, sequences) = (backend.pool(), backend.stream(), limits.max_sequences);
        let mask_words = limits.sampled_vocabulary.div_ceil(32);
        Ok(Self {
            rows: StagedBuffer::new(pool, stream, sequences)?,
            scores: StagedBuffer::new(pool, stream, sequences)?,
            masks: StagedBuffer::new(pool, stream, sequences * mask_words)?,
            biases: StagedBuffer::new(pool, stream, sequences * MAX_BIASES)?,
            prefixes: StagedBuffer::new(pool, stream, sequences * MAX_BIAS_PREFIX_TOKENS)?,
            mask_words,
        })
    }

    pub fn are_wanted_by(sequence: &SequenceStep) -> bool {
        sequence.penalties.is_some_and(|penalties| !penalties.is_neutral())
            || sequence.biases.iter().any(|bias| bias.applies_at(sequence.answer_position()))
            || sequence.allowed.is_some()
            || sequence.log_probabilities.is_some()
    }

    /// Enqueues the upload for a checked step that is padded to `size` sequences, but not of late masks.
    pub fn upload(&mut self, stream: &Stream, step: &Step, size: usize) -> Result<()> {
        let (mut rows, mut scores) =
            (vec![AdjustmentRow::NEUTRAL; size], vec![ScoreRow::SKIP; size]);
        let (mut masks, mut biases, mut prefixes) = (Vec::new(), Vec::new(), Vec::new());
        for ((sequence, row), score) in step.sequences.iter().zip(&mut rows).zip(&mut scores) {
            let (first_bias, position) = (biases.len(), sequence.answer_position());
            for bias in sequence.biases.iter().filter(|bias| bias.applies_at(position)) {
                let prefix = prefixes.len()..prefixes.len() + bias.prefix().len();
                let entry = TokenBias::new(bias.token(), bias.value()).with_prefix(prefix);
                biases.push(entry.with_growth(bias.growth_at(position)));
                prefixes.extend(bias.prefix());
            }
            *row = penalties_of(sequence).with_biases(first_bias..biases.len())?;
            if let Some(mask) = sequence.allowed {
                *row = row.with_mask(masks.len() as u32);
                masks.push(mask);
            }
            *score = sequence.log_probabilities.map_or(ScoreRow::SKIP, ScoreRow::best);
        }
        self.rows.write(stream, &rows)?;
        self.scores.write(stream, &scores)?;
        if !biases.is_empty() {
            self.biases.write(stream, &biases)?;
            self.prefixes.write(stream, &prefixes)?;
        }
        if step.has_late_masks { Ok(()) } else { self.upload_masks(stream, &masks) }
    }

    pub fn upload_masks(&mut self, stream: &Stream, masks: &[&TokenMask]) -> Result<()> {
        self.masks.upload(stream, masks.len() * self.mask_words, |words| {
            for (target, mask) in words.chunks_mut(self.mask_words).zip(masks) {
                target.copy_from_slice(mask.words());
            }
            Ok::<_, Error>(())
        })
    }
}

fn penalties_of(sequence: &SequenceStep) -> AdjustmentRow {
    let penalties = sequence.penalties.unwrap_or_default();
    AdjustmentRow::NEUTRAL
        .with_prompt_boost(penalties.prompt_boost())
        .with_repetition(penalties.repetition())
        .with_occurrences(penalties.presence(), penalties.frequency(), sequence.prompt_length)
        .with_unique_ngrams(penalties.no_repeat_ngram(), penalties.no_prompt_ngram())
}

use libmir_runtime::backend::{Limits, SequenceStep};
use mircuda::Stream;
use mircuda_ops::{AdjustmentRow, ScoreRow, StagedBuffer};

use crate::{CudaBackend, Error, Result};

/// The penalties, masks and log-probabilities of a step. One with none neither uploads them nor
/// launches their kernels.
#[derive(Debug)]
pub(super) struct Extras {
    pub adjustments: StagedBuffer<AdjustmentRow>,
    pub scores: StagedBuffer<ScoreRow>,
    /// Those of the sequences that have one, in order.
    pub masks: StagedBuffer<u32>,
    mask_words: usize,
}

impl Extras {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (pool, stream, sequences) = (backend.pool(), backend.stream(), limits.max_sequences);
        let mask_words = limits.sampled_vocabulary.div_ceil(32);
        Ok(Self {
            adjustments: StagedBuffer::new(pool, stream, sequences)?,
            scores: StagedBuffer::new(pool, stream, sequences)?,
            masks: StagedBuffer::new(pool, stream, sequences * mask_words)?,
            mask_words,
        })
    }

    pub fn are_wanted_by(sequence: &SequenceStep) -> bool {
        sequence.penalties.is_some_and(|penalties| !penalties.is_neutral())
            || sequence.allowed.is_some()
            || sequence.log_probabilities.is_some()
    }

    /// Enqueues the upload for a checked step that is padded to `rows` sequences.
    pub fn upload(&mut self, stream: &Stream, step: &[SequenceStep], rows: usize) -> Result<()> {
        let (mut adjustments, mut scores) =
            (vec![AdjustmentRow::NEUTRAL; rows], vec![ScoreRow::SKIP; rows]);
        let mut masks = Vec::new();
        for (row, sequence) in step.iter().enumerate() {
            adjustments[row] = penalties_of(sequence);
            if let Some(mask) = sequence.allowed {
                adjustments[row] = adjustments[row].with_mask(masks.len() as u32);
                masks.push(mask.words());
            }
            scores[row] = sequence.log_probabilities.map_or(ScoreRow::SKIP, ScoreRow::best);
        }
        self.adjustments.write(stream, &adjustments)?;
        self.scores.write(stream, &scores)?;
        self.masks.upload(stream, masks.len() * self.mask_words, |words| {
            for (target, mask) in words.chunks_mut(self.mask_words).zip(masks) {
                target.copy_from_slice(mask);
            }
            Ok::<_, Error>(())
        })
    }
}

fn penalties_of(sequence: &SequenceStep) -> AdjustmentRow {
    let penalties = sequence.penalties.unwrap_or_default();
    let row = AdjustmentRow::NEUTRAL.with_repetition(penalties.repetition());
    row.with_occurrences(penalties.presence(), penalties.frequency(), sequence.prompt_length)
}

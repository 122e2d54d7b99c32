use std::ops::RangeInclusive;

use libmir_runtime::backend::{
    Limits, MAX_BIAS_PREFIX_TOKENS, MAX_BIASES, SequenceStep, TokenMask,
};
use mircuda::Stream;
use mircuda_ops::{AdjustmentRow, StagedBuffer, TokenBias};

use super::entry::Entry;
use crate::backend::CudaBackend;
use crate::error::{Error, Result};
use crate::plan::sizes::{choice_places, choice_rows};

/// The biases and masks of a step. One with none, and with no penalties or log-probabilities, neither uploads
/// them nor launches their kernels.
#[derive(Debug)]
pub(super) struct Adjustments {
    pub masks: StagedBuffer<u32>,
    pub biases: StagedBuffer<TokenBias>,
    pub prefixes: StagedBuffer<u32>,
    mask_words: usize,
    listed: Listed,
}

/// What the step's sequences have, in order.
#[derive(Debug, Default)]
struct Listed {
    biases: Vec<TokenBias>,
    prefixes: Vec<u32>,
    /// The sequences' own masks come first, since they may be late. Those of drafts follow all of them.
    own_masks: usize,
    all_own_masks: usize,
    draft_masks: Vec<u32>,
}

impl Adjustments {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (pool, stream) = (backend.pool(), backend.stream());
        let mask_words = limits.sampled_vocabulary.div_ceil(32);
        Ok(Self {
            masks: StagedBuffer::new(pool, stream, choice_rows(limits) * mask_words)?,
            biases: StagedBuffer::new(pool, stream, choice_places(limits) * MAX_BIASES)?,
            prefixes: StagedBuffer::new(
                pool,
                stream,
                limits.max_sequences * MAX_BIAS_PREFIX_TOKENS,
            )?,
            mask_words,
            listed: Listed::default(),
        })
    }

    pub fn are_wanted_by(entry @ Entry { sequence, .. }: &Entry) -> bool {
        let applies = |position| sequence.biases.iter().any(|bias| bias.applies_at(position));
        sequence.penalties.is_some_and(|penalties| !penalties.is_neutral())
            || answer_positions(entry).any(applies)
            || sequence.allowed.is_some()
            || !sequence.draft_masks.is_empty()
            || sequence.log_probabilities.is_some()
    }

    /// Starts on a step in which so many sequences have a mask of their own.
    pub fn begin(&mut self, all_own_masks: usize) {
        self.listed = Listed { all_own_masks, ..Listed::default() };
    }

    /// Lists what the step's next sequence has. The result describes each of its choices, after any number of
    /// rejected drafts.
    pub fn add<'a>(
        &mut self,
        entry: &'a Entry,
    ) -> impl Fn(usize, usize) -> Result<AdjustmentRow> + use<'a> {
        let (sequence, listed, positions) =
            (entry.sequence, &mut self.listed, answer_positions(entry));
        let (first_position, first_prefix, mut runs) =
            (*positions.start(), listed.prefixes.len(), Vec::new());
        listed.prefixes.extend(sequence.biases.iter().flat_map(|bias| bias.prefix()));
        for position in positions {
            let (first, mut prefix) = (listed.biases.len(), 0..first_prefix);
            for bias in sequence.biases {
                prefix = prefix.end..prefix.end + bias.prefix().len();
                if bias.applies_at(position) {
                    let entry =
                        TokenBias::new(bias.token(), bias.value()).with_prefix(prefix.clone());
                    listed.biases.push(entry.with_growth(bias.growth_at(position)));
                }
            }
            runs.push(first..listed.biases.len());
        }

        let own_mask = sequence.allowed.map(|_| listed.own_masks);
        let first_draft_mask = listed.all_own_masks + listed.draft_masks.len() / self.mask_words;
        listed.own_masks += usize::from(own_mask.is_some());
        listed.draft_masks.extend(sequence.draft_masks.iter().flat_map(TokenMask::words));
        move |choice, rejected| {
            let position = entry.length_at(choice, rejected).saturating_sub(sequence.prompt_length);
            let row =
                penalties_of(sequence).with_biases(runs[position - first_position].clone())?;
            let draft = choice.checked_sub(1).filter(|_| !sequence.draft_masks.is_empty());
            let mask = draft.map(|draft| first_draft_mask + draft).or(own_mask);
            Ok(mask.map_or(row, |mask| row.with_mask(mask as u32)))
        }
    }

    /// Enqueues the upload of the biases that are listed.
    pub fn upload_biases(&mut self, stream: &Stream) -> Result<()> {
        if !self.listed.biases.is_empty() {
            self.biases.write(stream, &self.listed.biases)?;
            self.prefixes.write(stream, &self.listed.prefixes)?;
        }
        Ok(())
    }

    /// The same for the sequences' own `masks`, and those of their drafts.
    pub fn upload_masks(&mut self, stream: &Stream, masks: &[&TokenMask]) -> Result<()> {
        let (own, of_drafts) = (masks.len() * self.mask_words, &self.listed.draft_masks);
        self.masks.upload(stream, own + of_drafts.len(), |words| {
            for (target, mask) in words.chunks_mut(self.mask_words).zip(masks) {
                target.copy_from_slice(mask.words());
            }
            words[own..].copy_from_slice(of_drafts);
            Ok::<_, Error>(())
        })
    }
}

/// The numbers in the answer of all tokens that it may choose.
fn answer_positions(entry: &Entry) -> RangeInclusive<usize> {
    let lengths = [entry.length_at(0, entry.slack()), entry.length_at(entry.choices() - 1, 0)];
    let [first, last] = lengths.map(|length| length.saturating_sub(entry.sequence.prompt_length));
    first..=last
}

fn penalties_of(sequence: &SequenceStep) -> AdjustmentRow {
    let penalties = sequence.penalties.unwrap_or_default();
    AdjustmentRow::NEUTRAL
        .with_prompt_boost(penalties.prompt_boost())
        .with_repetition(penalties.repetition())
        .with_occurrences(penalties.presence(), penalties.frequency(), sequence.prompt_length)
        .with_unique_ngrams(penalties.no_repeat_ngram(), penalties.no_prompt_ngram())
}

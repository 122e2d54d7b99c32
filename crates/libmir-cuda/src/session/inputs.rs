use libmir_runtime::backend::{
    EmbeddingSpan, Input, Limits, NO_TOKEN, Positions, Readback, SequenceStep, Step,
};
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{Batch, BatchSequence, Embedding, SamplerRow, StagedBuffer};
use rustc_hash::FxHashMap;

use super::capacity::longest_table;
use super::extras::Extras;
use crate::{CudaBackend, Result, sampling};

const SAMPLER_WORDS: usize = size_of::<SamplerRow>() / size_of::<u32>();
const NO_SLOT: u32 = u32::MAX;

/// The size of the graph that decodes `sequences`: exact up to 16, and then four sizes to each
/// doubling. So padding is under a fifth of a batch, and never takes it to a product's next tile.
pub(super) fn bucket(sequences: usize, max_sequences: usize) -> usize {
    let spacing = if sequences <= 16 { 1 } else { sequences.next_power_of_two() / 8 };
    sequences.next_multiple_of(spacing).min(max_sequences)
}

/// All that differs between two steps, in device memory, so that no graph is captured twice.
///
/// A decode step needs one copy, and more only for its extras.
/// The batch's payload holds the sequences' sampling settings, and
/// then in decode their tokens and those tokens' KV slots. In prefill it holds their last rows
/// instead, and the tokens and slots come in a second copy, with the rows' ends if any looks ahead.
#[derive(Debug)]
pub(super) struct Inputs {
    limits: Limits,
    batch: Batch,
    prompts: StagedBuffer<u32>,
    /// Each with its first row.
    spans: Vec<(usize, EmbeddingSpan)>,
    extras: Extras,
    has_extras: bool,
    narrows: bool,
}

impl Inputs {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (pool, stream, sequences) = (backend.pool(), backend.stream(), limits.max_sequences);
        let (pages, payload_len) = (longest_table(limits), sequences * (SAMPLER_WORDS + 2));
        Ok(Self {
            limits: *limits,
            batch: Batch::new(pool, stream, limits.page_size, sequences, pages, payload_len)?,
            prompts: StagedBuffer::new(pool, stream, 3 * limits.max_rows)?,
            spans: Vec::new(),
            extras: Extras::new(backend, limits)?,
            has_extras: false,
            narrows: false,
        })
    }

    /// Enqueues the upload of a checked step. `sampled` has the previous step's rows by id.
    pub fn upload(
        &mut self,
        stream: &Stream,
        &Step { sequences: step, readback, .. }: &Step,
        sampled: &FxHashMap<u128, u32>,
    ) -> Result<()> {
        let rows = step.iter().map(SequenceStep::rows).sum();
        let is_decode = rows == step.len();
        let size = if is_decode { bucket(rows, self.limits.max_sequences) } else { step.len() };
        let mut tokens = self.describe_tokens(step, sampled, rows.max(size))?;

        let looks_ahead = !is_decode
            && step.iter().flat_map(|sequence| sequence.spans).any(EmbeddingSpan::is_two_way);
        self.spans = place_spans(step);
        let reads_all =
            matches!(readback, Readback::Logits(Positions::All) | Readback::Hidden(Positions::All));
        self.narrows = !is_decode && !reads_all;

        let mut payload = sampler_words(step, size)?;
        if is_decode {
            payload.extend(tokens);
        } else {
            if looks_ahead {
                tokens.extend(step.iter().flat_map(ends));
            }
            self.prompts.write(stream, &tokens)?;
            payload.extend(step.iter().scan(0, |end, sequence| {
                *end += sequence.rows() as u32;
                Some(*end - 1)
            }));
        }
        self.has_extras = step.iter().any(Extras::are_wanted_by);
        if self.has_extras {
            self.extras.upload(stream, step, size)?;
        }
        let mut sequences = Vec::with_capacity(size);
        sequences.extend(step.iter().map(describe));
        sequences.resize(size, BatchSequence::PADDING);
        self.batch.upload(stream, &sequences, &payload)?;
        if looks_ahead {
            self.batch.set_ends(self.prompts.device().view(2 * rows..3 * rows)?)?;
        }
        Ok(())
    }

    /// Enqueues the upload of a decode step that is all padding, and so touches no KV page.
    pub fn upload_padding(
        &mut self,
        stream: &Stream,
        bucket: usize,
        has_extras: bool,
    ) -> Result<()> {
        let mut payload = sampler_words(&[], bucket)?;
        payload.extend(self.describe_tokens(&[], &FxHashMap::default(), bucket)?);
        self.has_extras = has_extras;
        if has_extras {
            self.extras.upload(stream, &[], bucket)?;
        }
        self.spans.clear();
        self.narrows = false;
        Ok(self.batch.upload(stream, &vec![BatchSequence::PADDING; bucket], &payload)?)
    }

    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// Whether the last layer drops all but each sequence's last row, once it has stored their keys
    /// and values. Nothing would read the others.
    pub fn narrows(&self) -> bool {
        self.narrows
    }

    /// The rows that leave the last layer.
    pub fn final_rows(&self) -> usize {
        if self.narrows { self.batch.sequences() } else { self.batch.rows() }
    }

    pub fn spans(&self) -> &[(usize, EmbeddingSpan)] {
        &self.spans
    }

    pub fn extras(&self) -> Option<&Extras> {
        self.has_extras.then_some(&self.extras)
    }

    pub fn sampler_rows(&self) -> Result<DeviceBuffer<SamplerRow>> {
        Ok(self.batch.payload()?.view(..self.batch.sequences() * SAMPLER_WORDS)?.cast()?)
    }

    /// One of each for each row.
    pub fn tokens_and_slots(&self) -> Result<[DeviceBuffer<u32>; 2]> {
        let rows = self.batch.rows();
        let words =
            if self.batch.is_decode() { &self.after_settings()? } else { self.prompts.device() };
        Ok([words.view(..rows)?, words.view(rows..2 * rows)?])
    }

    /// In prefill, each sequence's last row.
    pub fn last_rows(&self) -> Result<DeviceBuffer<u32>> {
        Ok(self.after_settings()?.view(..self.batch.sequences())?)
    }

    fn after_settings(&self) -> Result<DeviceBuffer<u32>> {
        Ok(self.batch.payload()?.view(self.batch.sequences() * SAMPLER_WORDS..)?)
    }

    /// The tokens of `rows` rows, and then their slots. Padding has no token, so its activations are
    /// NaN, and in a routed layer all of it goes to the same few experts.
    fn describe_tokens(
        &self,
        step: &[SequenceStep],
        sampled: &FxHashMap<u128, u32>,
        rows: usize,
    ) -> Result<Vec<u32>> {
        let mut words = Vec::with_capacity(2 * rows);
        for &SequenceStep { id, input, .. } in step {
            match input {
                Input::Tokens(tokens) => words.extend(tokens),
                Input::Sampled => match sampled.get(&id.as_u128()) {
                    Some(&row) => words.push(Embedding::sampled(row)),
                    None => return Err(libmir_runtime::Error::NotSampled { id }.into()),
                },
            }
        }
        words.resize(rows, NO_TOKEN);

        let (shift, place_bits) = (self.limits.page_size.ilog2(), self.limits.page_size - 1);
        for sequence in step {
            let pages = sequence.table.pages();
            let slot = |position: usize| {
                pages[position >> shift] << shift | (position & place_bits) as u32
            };
            words.extend((sequence.first_position()..sequence.table.token_count()).map(slot));
        }
        words.resize(2 * rows, NO_SLOT);
        Ok(words)
    }
}

/// The sampling settings of `size` sequences, with room for the rest of the payload.
fn sampler_words(step: &[SequenceStep], size: usize) -> Result<Vec<u32>> {
    let mut words = Vec::with_capacity(size * (SAMPLER_WORDS + 2));
    words.resize(size * SAMPLER_WORDS, 0);
    for (row, sequence) in bytemuck::cast_slice_mut(&mut words).iter_mut().zip(step) {
        *row = sampling::sampler_row(sequence.sampling, sequence.table.token_count())?;
    }
    Ok(words)
}

fn place_spans(step: &[SequenceStep]) -> Vec<(usize, EmbeddingSpan)> {
    let (mut placed, mut first_row) = (Vec::new(), 0);
    for sequence in step {
        let row =
            |span: &EmbeddingSpan| first_row + span.positions().start - sequence.first_position();
        placed.extend(sequence.spans.iter().map(|span| (row(span), span.clone())));
        first_row += sequence.rows();
    }
    placed
}

/// The end of the keys that each of a sequence's rows may see.
fn ends(sequence: &SequenceStep) -> Vec<u32> {
    let first = sequence.first_position();
    let mut ends: Vec<_> = (first as u32 + 1..=sequence.table.token_count() as u32).collect();
    for span in sequence.spans.iter().filter(|span| span.is_two_way()) {
        let positions = span.positions();
        ends[positions.start - first..positions.end - first].fill(positions.end as u32);
    }
    ends
}

fn describe<'a>(sequence: &SequenceStep<'a>) -> BatchSequence<'a> {
    let table = sequence.table;
    BatchSequence { rows: sequence.rows(), length: table.token_count(), pages: table.pages() }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::bucket;

    #[test]
    fn buckets_are_few_and_waste_little() {
        for size in 1..=4096 {
            let padded = bucket(size, 4096);
            assert!((padded - size) * 5 < padded && padded <= size.next_power_of_two(), "{size}");
        }
        assert_eq!([3, 5, 17, 100, 200].map(|size| bucket(size, 210)), [3, 5, 20, 112, 210]);
        assert_eq!((1..=256).map(|size| bucket(size, 256)).collect::<BTreeSet<_>>().len(), 32);
    }
}

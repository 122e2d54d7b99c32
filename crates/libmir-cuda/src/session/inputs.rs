//! All that differs between two steps of one shape, in device memory.

use std::ops::Range;

use libmir_runtime::backend::{
    EmbeddingSpan, Input, LastStep, Limits, NO_TOKEN, SequenceStep, Step,
};
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{Batch, BatchSequence, Embedding, SamplerRow, StagedBuffer};

use super::adjustments::Adjustments;
use super::shape::Shape;
use crate::backend::CudaBackend;
use crate::error::Result;
use crate::plan::sizes::{activation_rows, batch_reaches, batch_sizes};
use crate::sampling;

const SAMPLER_WORDS: usize = size_of::<SamplerRow>() / size_of::<u32>();
const NO_SLOT: u32 = u32::MAX;

/// The lists that every step has. They lie one after the other, so that one copy brings them.
pub(super) struct Lists<T> {
    /// For each sequence, its sampling settings and its last row.
    sampling: T,
    pub last_rows: T,
    /// For each row, its token and the slot of that token's id.
    pub tokens: T,
    pub slots: T,
}

impl Lists<Range<usize>> {
    fn places(Shape { sequences, rows, .. }: Shape) -> Self {
        let mut end = 0;
        let mut next = |words| {
            end += words;
            end - words..end
        };
        Self {
            sampling: next(sequences * SAMPLER_WORDS),
            last_rows: next(sequences),
            tokens: next(rows),
            slots: next(rows),
        }
    }
}

impl Lists<DeviceBuffer<u32>> {
    pub fn sampling(&self) -> Result<DeviceBuffer<SamplerRow>> {
        Ok(self.sampling.cast()?)
    }
}

#[derive(Debug)]
pub(super) struct Inputs {
    limits: Limits,
    pub shape: Shape,
    words: StagedBuffer<u32>,
    /// One for each group of layers.
    pub batches: Vec<Batch>,
    ends: StagedBuffer<u32>,
    /// Each with its first row.
    pub spans: Vec<(usize, EmbeddingSpan)>,
    pub adjustments: Adjustments,
}

impl Inputs {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (pool, stream) = (backend.pool(), backend.stream());
        let largest =
            Shape { rows: activation_rows(limits), ..Shape::uniform(limits.max_sequences, false) };
        let batch = |reach| Batch::reaching(pool, stream, batch_sizes(limits), 0, reach);
        Ok(Self {
            limits: *limits,
            shape: Shape::default(),
            words: StagedBuffer::new(pool, stream, Lists::places(largest).slots.end)?,
            batches: batch_reaches(limits).map(batch).collect::<Result<_, _>>()?,
            ends: StagedBuffer::new(pool, stream, limits.max_rows)?,
            spans: Vec::new(),
            adjustments: Adjustments::new(backend, limits)?,
        })
    }

    /// The shape of a checked step.
    pub fn shape_of(step: &Step, limits: &Limits) -> Shape {
        Shape::of(step, limits.max_sequences, step.sequences.iter().any(Adjustments::are_wanted_by))
    }

    /// Enqueues the upload of checked sequences, padded to `shape`. Padding touches no KV page. It has no
    /// token, so its activations are NaN, and in a routed layer all of it goes to the same few experts.
    pub fn upload(
        &mut self,
        stream: &Stream,
        step: &[SequenceStep],
        shape: Shape,
        last: &LastStep,
    ) -> Result<()> {
        let (places, page_size) = (Lists::places(shape), self.limits.page_size);
        self.words
            .upload(stream, places.slots.end, |words| fill(words, places, step, last, page_size))?;
        if shape.is_adjusted {
            self.adjustments.upload(stream, step, shape.sequences)?;
        }
        self.spans = place_spans(step);
        let looks_ahead =
            !shape.is_uniform() && self.spans.iter().any(|(_, span)| span.is_two_way());
        let ends = looks_ahead.then(|| step.iter().flat_map(ends).collect::<Vec<_>>());
        for (group, batch) in self.batches.iter_mut().enumerate() {
            let blocks =
                step.iter().map(|it| self.limits.blocks(it.table, group, it.first_position()));
            let blocks: Vec<_> = blocks.collect();
            let sequences = step.iter().zip(&blocks).map(|(sequence, pages)| BatchSequence {
                rows: sequence.rows(),
                length: sequence.table.token_count(),
                pages,
            });
            let mut sequences: Vec<_> = sequences.collect();
            sequences.resize(shape.sequences, BatchSequence::PADDING);
            batch.upload(stream, &sequences, &[])?;
            ends.iter().try_for_each(|ends| batch.set_ends(stream, ends, &mut self.ends))?;
        }
        self.shape = shape;
        Ok(())
    }

    pub fn lists(&self) -> Result<Lists<DeviceBuffer<u32>>> {
        let (places, words) = (Lists::places(self.shape), self.words.device());
        Ok(Lists {
            sampling: words.view(places.sampling)?,
            last_rows: words.view(places.last_rows)?,
            tokens: words.view(places.tokens)?,
            slots: words.view(places.slots)?,
        })
    }
}

fn fill(
    words: &mut [u32],
    places: Lists<Range<usize>>,
    step: &[SequenceStep],
    last: &LastStep,
    page_size: usize,
) -> Result<()> {
    words[..places.tokens.start].fill(0);
    words[places.tokens.clone()].fill(NO_TOKEN);
    words[places.slots.clone()].fill(NO_SLOT);
    let mut first_row = 0;
    for (index, sequence @ SequenceStep { table, .. }) in step.iter().enumerate() {
        let (first, rows) = (sequence.first_position(), sequence.rows());
        bytemuck::cast_slice_mut(&mut words[places.sampling.clone()])[index] =
            sampling::sampler_row(sequence.sampling, table.token_count())?;
        words[places.last_rows.start + index] = (first_row + rows - 1) as u32;
        let tokens = &mut words[places.tokens.start + first_row..][..rows];
        match sequence.input {
            Input::Tokens(given) => tokens.copy_from_slice(given),
            Input::Sampled => {
                tokens[0] = Embedding::sampled(last.sampled(sequence.id, first)? as u32)
            }
        }
        for (slot, position) in
            words[places.slots.start + first_row..][..rows].iter_mut().zip(first..)
        {
            *slot = table.pages()[position / page_size] * page_size as u32
                + (position % page_size) as u32;
        }
        first_row += rows;
    }
    Ok(())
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

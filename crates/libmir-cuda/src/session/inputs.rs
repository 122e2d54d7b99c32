//! All that differs between two steps of one shape, in device memory.

use std::ops::Range;

use libmir_runtime::backend::{
    EmbeddingSpan, Input, LastStep, Limits, NO_TOKEN, SequenceStep, Step,
};
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{Batch, BatchSequence, Embedding, SamplerRow, StagedBuffer};

use super::adjustments::Adjustments;
use super::shape::Shape;
use crate::error::Result;
use crate::model::CudaModel;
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
    /// Where the RoPE has axes, the coordinates of each row, and of each sequence's last.
    coordinates: [T; 2],
}

impl Lists<Range<usize>> {
    fn places(Shape { sequences, rows, .. }: Shape, has_axes: bool) -> Self {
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
            coordinates: [rows, sequences].map(|count| next(if has_axes { 3 * count } else { 0 })),
        }
    }

    fn words(&self) -> usize {
        self.coordinates[1].end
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
    has_axes: bool,
    pub shape: Shape,
    words: StagedBuffer<u32>,
    /// One for each group of layers.
    pub batches: Vec<Batch>,
    /// The same with only each sequence's last row, if any layer attends with those.
    pub narrowed: Vec<Batch>,
    ends: StagedBuffer<u32>,
    /// Each with its first row.
    pub spans: Vec<(usize, EmbeddingSpan)>,
    pub adjustments: Adjustments,
}

impl Inputs {
    pub fn new(model: &CudaModel, limits: &Limits) -> Result<Self> {
        let (backend, footprint) = (model.backend(), model.footprint());
        let has_axes = footprint.has_axes();
        let (pool, stream) = (backend.pool(), backend.stream());
        let largest =
            Shape { rows: activation_rows(limits), ..Shape::uniform(limits.max_sequences, false) };
        let batch = |reach| Batch::reaching(pool, stream, batch_sizes(limits), 0, reach);
        Ok(Self {
            limits: *limits,
            has_axes,
            shape: Shape::default(),
            words: StagedBuffer::new(pool, stream, Lists::places(largest, has_axes).words())?,
            batches: batch_reaches(limits).map(batch).collect::<Result<_, _>>()?,
            narrowed: batch_reaches(limits)
                .filter(|_| footprint.attends_narrowed())
                .map(batch)
                .collect::<Result<_, _>>()?,
            ends: StagedBuffer::new(pool, stream, limits.max_rows)?,
            spans: Vec::new(),
            adjustments: Adjustments::new(backend, limits)?,
        })
    }

    /// The shape of a checked step.
    pub fn shape_of(step: &Step, limits: &Limits) -> Shape {
        let is_adjusted = step.sequences.iter().any(Adjustments::are_wanted_by);
        Shape::of(step, limits.max_sequences, is_adjusted || step.has_late_masks)
    }

    /// Enqueues the upload of checked sequences, padded to `shape`. Padding touches no KV page. It has no
    /// token, so its activations are NaN, and in a routed layer all of it goes to the same few experts.
    pub fn upload(
        &mut self,
        stream: &Stream,
        step: &Step,
        shape: Shape,
        last: &LastStep,
    ) -> Result<()> {
        let (places, sequences) = (Lists::places(shape, self.has_axes), step.sequences);
        self.words.upload(stream, places.words(), |words| {
            if self.has_axes {
                fill_coordinates(words, &places, sequences);
            }
            fill(words, places, sequences, last, self.limits.page_size)
        })?;
        if shape.is_adjusted {
            self.adjustments.upload(stream, step, shape.sequences)?;
        }
        self.spans =
            step.placed_spans().into_iter().map(|(row, span)| (row, span.clone())).collect();
        self.shape = shape;
        self.upload_batches(stream, sequences)
    }

    fn upload_batches(&mut self, stream: &Stream, step: &[SequenceStep]) -> Result<()> {
        let ([all, last], limits, shape) = (self.lists()?.coordinates, &self.limits, self.shape);
        // A graph must serve sequences with pictures too. Any other step is faster without coordinates.
        let has_coordinates =
            self.has_axes && (shape.is_uniform() || step.iter().any(SequenceStep::has_grid));
        let describe = |batches: &mut [Batch], most_rows: usize, coordinates: DeviceBuffer<u32>| {
            for (group, batch) in batches.iter_mut().enumerate() {
                let sizes =
                    step.iter().map(|it| (it.rows().min(most_rows), it.table.token_count()));
                let blocks = step.iter().zip(sizes.clone());
                let blocks: Vec<_> = blocks
                    .map(|(it, (rows, length))| limits.blocks(it.table, group, length - rows))
                    .collect();
                let mut sequences: Vec<_> = sizes
                    .zip(&blocks)
                    .map(|((rows, length), pages)| BatchSequence { rows, length, pages })
                    .collect();
                sequences.resize(shape.sequences, BatchSequence::PADDING);
                batch.upload(stream, &sequences, &[])?;
                if has_coordinates {
                    batch.set_coordinates(coordinates.view(..)?)?;
                }
            }
            Result::<_>::Ok(())
        };
        describe(&mut self.batches, usize::MAX, all)?;
        if shape.final_rows < shape.rows {
            describe(&mut self.narrowed, 1, last)?;
        }
        if !shape.is_uniform() && self.spans.iter().any(|(_, span)| span.is_two_way()) {
            let ends: Vec<_> =
                step.iter().flat_map(SequenceStep::ends).map(|end| end as u32).collect();
            self.batches
                .iter_mut()
                .try_for_each(|batch| batch.set_ends(stream, &ends, &mut self.ends))?;
        }
        Ok(())
    }

    pub fn lists(&self) -> Result<Lists<DeviceBuffer<u32>>> {
        let (places, words) = (Lists::places(self.shape, self.has_axes), self.words.device());
        let [all, last] = places.coordinates.map(|place| words.view(place));
        Ok(Lists {
            coordinates: [all?, last?],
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

/// Those of padding are never read.
fn fill_coordinates(words: &mut [u32], places: &Lists<Range<usize>>, step: &[SequenceStep]) {
    let [mut all, mut last] = places.coordinates.clone();
    for rows in step.iter().map(SequenceStep::coordinates) {
        for (list, rows) in [(&mut all, &rows[..]), (&mut last, &rows[rows.len() - 1..])] {
            rows.as_flattened()
                .iter()
                .zip(list)
                .for_each(|(&coordinate, word)| words[word] = coordinate as u32);
        }
    }
}

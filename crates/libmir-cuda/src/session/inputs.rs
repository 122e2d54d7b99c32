//! All that differs between two steps of one shape, in device memory.

use libmir_runtime::backend::{EmbeddingSpan, Limits, SequenceStep, Step};
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{Batch, BatchSequence, StagedBuffer};

use super::adapters::AdapterInputs;
use super::adjustments::Adjustments;
use super::entry::Entry;
use super::lists::{Layout, Lists, Writer};
use super::rewind::Rewind;
use super::shape::Shape;
use crate::error::Result;
use crate::model::CudaModel;
use crate::plan::sizes::{activation_rows, batch_reaches, batch_sizes, choice_rows};

#[derive(Debug)]
pub(super) struct Inputs {
    limits: Limits,
    layout: Layout,
    attends_narrowed: bool,
    pub shape: Shape,
    words: StagedBuffer<u32>,
    /// One for each group of layers.
    pub batches: Vec<Batch>,
    /// The same with only the tails, if any layer attends with those.
    tails: Vec<Batch>,
    ends: StagedBuffer<u32>,
    /// Each with its first row.
    pub spans: Vec<(usize, EmbeddingSpan)>,
    pub adjustments: Adjustments,
    /// Present if the model has any.
    pub adapters: Option<AdapterInputs>,
    rewind: Rewind,
}

impl Inputs {
    pub fn new(model: &CudaModel, limits: &Limits) -> Result<Self> {
        let (backend, footprint) = (model.backend(), model.footprint());
        let (pool, stream, layout) =
            (backend.pool(), backend.stream(), Layout::new(footprint, limits.page_size));
        let largest = Shape {
            rows: activation_rows(limits),
            choices: choice_rows(limits),
            width: 1 + limits.max_drafts,
            passes: limits.max_own_drafts,
            ..Shape::uniform(limits.max_sequences, true)
        };
        let batch = |reach| Batch::reaching(pool, stream, batch_sizes(limits), 0, reach);
        Ok(Self {
            limits: *limits,
            layout,
            attends_narrowed: footprint.attends_narrowed(),
            shape: Shape::default(),
            words: StagedBuffer::new(pool, stream, layout.places(largest).words())?,
            batches: batch_reaches(limits).map(batch).collect::<Result<_, _>>()?,
            tails: batch_reaches(limits)
                .filter(|_| footprint.has_tail_batches())
                .map(batch)
                .collect::<Result<_, _>>()?,
            ends: StagedBuffer::new(pool, stream, limits.max_rows)?,
            spans: Vec::new(),
            adjustments: Adjustments::new(backend, limits)?,
            adapters: (limits.adapters > 0)
                .then(|| AdapterInputs::new(backend, limits))
                .transpose()?,
            rewind: Rewind::new(backend, limits)?,
        })
    }

    /// Enqueues the upload of a checked step, padded to `shape`. Padding touches no KV page. It has no
    /// token, so its activations are NaN, and in a routed layer all of it goes to the same few experts.
    pub fn upload(
        &mut self,
        stream: &Stream,
        step: &Step,
        entries: &[Entry],
        shape: Shape,
    ) -> Result<()> {
        let Self { layout, words, adjustments, rewind, .. } = self;
        let masks = Vec::from_iter(step.sequences.iter().filter_map(|sequence| sequence.allowed));
        rewind.clear();
        adjustments.begin(masks.len());
        words.upload(stream, layout.places(shape).words(), |words| {
            Writer { layout: *layout, shape, words, rewind, adjustments }.fill(entries)
        })?;
        rewind.upload(stream, entries, shape.sequences)?;
        adjustments.upload_biases(stream)?;
        if shape.is_adjusted && !step.has_late_masks {
            adjustments.upload_masks(stream, &masks)?;
        }
        self.spans =
            step.placed_spans().into_iter().map(|(row, span)| (row, span.clone())).collect();
        self.adapters.iter_mut().try_for_each(|it| it.upload(stream, entries, shape))?;
        self.shape = shape;
        self.upload_batches(stream, entries)
    }

    /// Enqueues the move of the step's rows back over the drafts that the last one `rejected`.
    pub fn rewind(&mut self, stream: &Stream, rejected: &DeviceBuffer<u32>) -> Result<()> {
        let tails = if self.uses_tails() { &mut self.tails[..] } else { &mut [] };
        let batches = self.batches.iter_mut().chain(tails);
        self.rewind.apply(stream, rejected, &mut self.words.device().view(..)?, batches)
    }

    pub fn lists(&self) -> Result<Lists<DeviceBuffer<u32>>> {
        self.layout.views(self.shape, self.words.device())
    }

    /// The batches of the tails alone. Lookup needs none, and may get those of all rows.
    pub fn tail_batches(&self) -> &[Batch] {
        if self.uses_tails() { &self.tails } else { &self.batches }
    }

    fn uses_tails(&self) -> bool {
        let Shape { rows, final_rows, passes, .. } = self.shape;
        let is_drafted = passes > 0 && !self.limits.looks_up;
        !self.shape.is_short() && (is_drafted || self.attends_narrowed && final_rows < rows)
    }

    fn upload_batches(&mut self, stream: &Stream, entries: &[Entry]) -> Result<()> {
        let ([all, of_tails], limits, shape) =
            (self.lists()?.coordinates, &self.limits, self.shape);
        let (sequences, uses_tails) =
            (entries.iter().map(|entry| entry.sequence), self.uses_tails());
        // A graph must serve sequences with pictures too. Any other step is faster without coordinates.
        let has_coordinates = self.layout.has_axes
            && (shape.is_short() || sequences.clone().any(SequenceStep::has_grid));
        let tails = Vec::from_iter(entries.iter().map(Entry::tail));
        let describe = |batches: &mut [Batch], is_short: bool, coordinates: DeviceBuffer<u32>| {
            let sizes = entries.iter().map(|it| {
                (
                    if is_short { it.choices() } else { it.sequence.rows() },
                    it.sequence.table.token_count(),
                )
            });
            for (group, batch) in batches.iter_mut().enumerate() {
                let blocks: Vec<_> = (entries.iter().zip(sizes.clone()))
                    .map(|(it, (rows, length))| {
                        limits.blocks(it.sequence.table, group, length - rows - it.slack())
                    })
                    .collect();
                let mut sequences: Vec<_> = (sizes.clone().zip(&blocks))
                    .map(|((rows, length), pages)| BatchSequence { rows, length, pages })
                    .collect();
                sequences.resize(shape.sequences, BatchSequence::PADDING);
                batch.upload_with_tails(
                    stream,
                    &sequences,
                    &tails,
                    shape.padding().filter(|_| is_short),
                )?;
                if has_coordinates {
                    batch.set_coordinates(coordinates.view(..)?)?;
                }
            }
            Result::<_>::Ok(())
        };
        describe(&mut self.batches, shape.is_short(), all)?;
        if uses_tails {
            describe(&mut self.tails, true, of_tails)?;
        }
        if !shape.is_short() && self.spans.iter().any(|(_, span)| span.is_two_way()) {
            // A row sees up to itself without an end of its own, also after it has been moved back.
            let ends = entries
                .iter()
                .flat_map(|it| it.sequence.ends().into_iter().map(|end| (end - it.slack()) as u32));
            let ends = Vec::from_iter(ends);
            self.batches
                .iter_mut()
                .try_for_each(|batch| batch.set_ends(stream, &ends, &mut self.ends))?;
        }
        Ok(())
    }
}

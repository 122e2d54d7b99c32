//! The lists of words that describe a step. They lie one after the other, so that one copy brings them.

use std::ops::Range;

use libmir_runtime::backend::{Input, NO_TOKEN};
use mircuda::DeviceBuffer;
use mircuda_ops::{AdjustmentRow, Embedding, SamplerRow, ScoreRow};

use super::adjustments::Adjustments;
use super::entry::Entry;
use super::rewind::Rewind;
use super::shape::Shape;
use crate::error::Result;
use crate::plan::Footprint;
use crate::sampling;

const SAMPLER_WORDS: usize = size_of::<SamplerRow>() / size_of::<u32>();
const ADJUSTMENT_WORDS: usize = size_of::<AdjustmentRow>() / size_of::<u32>();

/// What decides a session's lists, beside a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub has_axes: bool,
    page_size: usize,
    /// If the drafter fills in a block, what stands for a draft.
    mask_token: Option<u32>,
}

/// A list that a step does not need is empty.
pub(super) struct Lists<T> {
    /// For each choice: its settings, and its row.
    pub sampling: T,
    pub adjustments: T,
    pub scores: T,
    pub tail_rows: T,
    /// Where the RoPE has axes, the coordinates of each row, and of each choice.
    pub coordinates: [T; 2],
    /// For each row, its token and the slot of that token's id.
    pub tokens: T,
    pub slots: T,
    /// For each choice its token, and for each sequence its assumed drafts.
    pub tail_tokens: T,
    pub assumed: T,
    /// The choices in which the drafter guesses. For a chain there is one for each pass and sequence, and for
    /// a block each choice names itself.
    pub origins: T,
}

impl Layout {
    pub fn new(footprint: &Footprint, page_size: usize) -> Self {
        Self { has_axes: footprint.has_axes(), page_size, mask_token: footprint.mask_token() }
    }

    pub fn places(&self, shape: Shape) -> Lists<Range<usize>> {
        let (Shape { sequences, rows, choices, passes, is_adjusted, .. }, mut end) = (shape, 0);
        let mut next = |is_needed, words| {
            let start = end;
            end += if is_needed { words } else { 0 };
            start..end
        };
        Lists {
            sampling: next(true, choices * SAMPLER_WORDS),
            adjustments: next(is_adjusted, choices * ADJUSTMENT_WORDS),
            scores: next(is_adjusted, choices),
            tail_rows: next(true, choices),
            coordinates: [rows, choices].map(|count| next(self.has_axes, 3 * count)),
            tokens: next(true, rows),
            slots: next(true, rows),
            tail_tokens: next(shape.has_drafts(), choices),
            assumed: next(shape.has_drafts(), sequences),
            origins: next(
                passes > 0,
                if self.mask_token.is_some() { choices } else { passes * sequences },
            ),
        }
    }

    pub fn views(
        &self,
        shape: Shape,
        words: &DeviceBuffer<u32>,
    ) -> Result<Lists<DeviceBuffer<u32>>> {
        let places = self.places(shape);
        let [all, tails] = places.coordinates.map(|place| words.view(place));
        Ok(Lists {
            sampling: words.view(places.sampling)?,
            adjustments: words.view(places.adjustments)?,
            scores: words.view(places.scores)?,
            tail_rows: words.view(places.tail_rows)?,
            coordinates: [all?, tails?],
            tokens: words.view(places.tokens)?,
            slots: words.view(places.slots)?,
            tail_tokens: words.view(places.tail_tokens)?,
            assumed: words.view(places.assumed)?,
            origins: words.view(places.origins)?,
        })
    }
}

impl Lists<Range<usize>> {
    pub fn words(&self) -> usize {
        self.origins.end
    }
}

/// Fills one step's lists.
pub(super) struct Writer<'a> {
    pub layout: Layout,
    pub shape: Shape,
    pub words: &'a mut [u32],
    pub rewind: &'a mut Rewind,
    pub adjustments: &'a mut Adjustments,
}

/// The numbers of a sequence, of its first row and of its first choice.
#[derive(Clone, Copy, Default)]
struct Cursor {
    sequence: usize,
    row: usize,
    choice: usize,
}

impl Writer<'_> {
    /// Padding has no token and no slot.
    pub fn fill(&mut self, entries: &[Entry]) -> Result<()> {
        let (places, mut at) = (self.layout.places(self.shape), Cursor::default());
        self.words[..places.tokens.start].fill(0);
        self.words[places.tokens.start..].fill(NO_TOKEN);
        bytemuck::cast_slice_mut(&mut self.words[places.adjustments.clone()])
            .fill(AdjustmentRow::NEUTRAL);
        for entry in entries {
            self.write_tokens(&places, entry, at);
            self.write_positions(&places, entry, at)?;
            self.write_choices(&places, entry, at)?;
            at = Cursor {
                sequence: at.sequence + 1,
                row: at.row + entry.sequence.rows(),
                choice: at.choice + entry.choices(),
            };
        }
        Ok(())
    }

    fn write_tokens(&mut self, places: &Lists<Range<usize>>, entry: &Entry, at: Cursor) {
        let (Entry { sequence, continuation }, start) = (entry, places.tokens.start + at.row);
        let (input, drafts) =
            self.words[start..][..sequence.rows()].split_at_mut(sequence.input.rows());
        match (sequence.input, continuation) {
            (Input::Tokens(given), _) => input.copy_from_slice(given),
            (_, last) => {
                input.fill(last.map_or(NO_TOKEN, |it| Embedding::sampled(it.index as u32)))
            }
        }
        if !self.shape.has_drafts() {
            return;
        }
        drafts.fill(self.layout.mask_token.unwrap_or(0));
        drafts[..sequence.drafts.len()].copy_from_slice(sequence.drafts);
        let end = start + sequence.rows();
        self.words.copy_within(end - entry.choices()..end, places.tail_tokens.start + at.choice);
        if let Some(assumed) = sequence.assumed_drafts {
            self.words[places.assumed.start + at.sequence] =
                assumed.min(sequence.draft_count()) as u32;
        }
        for draft in 0..sequence.own_drafts {
            let (place, origin) = match self.layout.mask_token {
                Some(_) => (at.choice + 1 + draft, at.choice + 1 + draft),
                None => (draft * self.shape.sequences + at.sequence, at.choice + draft),
            };
            self.words[places.origins.start + place] = origin as u32;
        }
    }

    fn write_positions(
        &mut self,
        places: &Lists<Range<usize>>,
        entry: &Entry,
        at: Cursor,
    ) -> Result<()> {
        let (sequence, size) = (entry.sequence, self.layout.page_size);
        let (first, rows, pages) =
            (sequence.first_position(), sequence.rows(), sequence.table.pages());
        let slot =
            |position: usize| pages[position / size] * size as u32 + (position % size) as u32;
        self.rewind.write(
            (self.words, places.slots.start + at.row),
            (entry, rows),
            |row, rejected| Ok(slot(first + row - rejected)),
        )?;
        if !self.layout.has_axes {
            return Ok(());
        }
        let (all, [of_rows, of_choices]) = (sequence.coordinates(), &places.coordinates);
        for (start, count) in [
            (of_rows.start + 3 * at.row, rows),
            (of_choices.start + 3 * at.choice, entry.choices()),
        ] {
            self.rewind.write((self.words, start), (entry, count), |row, rejected| {
                Ok(all[rows - count + row]
                    .map(|coordinate| coordinate.saturating_sub(rejected) as u32))
            })?;
        }
        Ok(())
    }

    fn write_choices(
        &mut self,
        places: &Lists<Range<usize>>,
        entry: &Entry,
        at: Cursor,
    ) -> Result<()> {
        let (sequence, count) = (entry.sequence, entry.choices());
        let tail_rows = &mut self.words[places.tail_rows.start + at.choice..][..count];
        tail_rows
            .iter_mut()
            .zip(at.row + sequence.rows() - count..)
            .for_each(|(word, row)| *word = row as u32);
        let start = places.sampling.start + at.choice * SAMPLER_WORDS;
        self.rewind.write((self.words, start), (entry, count), |choice, rejected| {
            sampling::sampler_row(sequence.sampling, entry.length_at(choice, rejected))
        })?;
        if !self.shape.is_adjusted {
            return Ok(());
        }
        let scores = &mut self.words[places.scores.start + at.choice..][..count];
        bytemuck::cast_slice_mut(scores)
            .fill(sequence.log_probabilities.map_or(ScoreRow::SKIP, ScoreRow::best));
        let start = places.adjustments.start + at.choice * ADJUSTMENT_WORDS;
        self.rewind.write((self.words, start), (entry, count), self.adjustments.add(entry))
    }
}

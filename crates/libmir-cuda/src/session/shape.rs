//! The shape of a step, which decides its launches.

use libmir_runtime::backend::{Limits, Positions, SamplingLogits, SequenceStep, Step};
use mircuda_ops::Padding;

use crate::plan::Footprint;
use crate::plan::sizes::choice_rows;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// All three count any padding. A sequence's *tail* is its drafts and the row before them, and each row of
    /// a tail is a *choice*.
    pub sequences: usize,
    pub rows: usize,
    pub choices: usize,
    /// The rows that leave the last layer. Once all keys and values are stored, only the tails go on, unless
    /// some other row is read.
    pub final_rows: usize,
    /// At least the rows of the longest tail.
    pub width: usize,
    /// Those of the session's drafter.
    pub passes: usize,
    pub is_adjusted: bool,
    /// Whether nothing needs the logits of other ranks, but only their best tokens.
    pub is_greedy_rank: bool,
}

impl Shape {
    pub fn of(step: &Step, limits: &Limits, footprint: &Footprint, is_adjusted: bool) -> Self {
        let most =
            |count: fn(&SequenceStep) -> usize| step.sequences.iter().map(count).max().unwrap_or(0);
        let (sequences, rows) = (step.sequences.len(), step.rows());
        let choices = step.sequences.iter().map(|it| 1 + it.draft_count()).sum();
        let (width, own_drafts) =
            ((1 + most(|it| it.draft_count())).next_power_of_two(), most(|it| it.own_drafts));
        let passes = if footprint.mask_token().is_some() { own_drafts.min(1) } else { own_drafts };
        let is_greedy = |sequence: &SequenceStep| {
            sequence.sampling == SamplingLogits::None && step.rows_read(sequence)[1].is_none()
        };
        let is_greedy_rank =
            footprint.split.is_some() && !is_adjusted && step.sequences.iter().all(is_greedy);
        let exact = Self {
            sequences,
            rows,
            choices,
            final_rows: rows,
            width,
            passes,
            is_adjusted,
            is_greedy_rank,
        };
        if rows == sequences {
            let padded = Self::uniform(bucket(sequences, limits.max_sequences), is_adjusted);
            return Self { is_greedy_rank, ..padded };
        }
        if rows == choices {
            // A sequence that pads such a step takes no row.
            let (sequences, rows) = (
                sequences.next_power_of_two().min(limits.max_sequences),
                bucket(rows, choice_rows(limits)),
            );
            return Self { sequences, rows, choices: rows, final_rows: rows, ..exact };
        }
        let reads_all = step.sequences.iter().any(|sequence| {
            sequence.scored.is_some() || step.rows_read(sequence).contains(&Some(Positions::All))
        });
        if reads_all || footprint.is_tapped_late() {
            exact
        } else {
            Self { final_rows: choices, ..exact }
        }
    }

    /// One row for each of so many sequences.
    pub fn uniform(sequences: usize, is_adjusted: bool) -> Self {
        let rows = sequences;
        Self {
            sequences,
            rows,
            choices: rows,
            final_rows: rows,
            width: 1,
            passes: 0,
            is_adjusted,
            is_greedy_rank: false,
        }
    }

    /// Whether it is all tails. Only such shapes are few enough to have graphs. The others have kernels long
    /// enough not to need one.
    pub fn is_short(&self) -> bool {
        self.rows == self.choices
    }

    pub fn has_drafts(&self) -> bool {
        self.width > 1
    }

    /// That of a batch of its tails.
    pub fn padding(&self) -> Option<Padding> {
        self.has_drafts().then_some(Padding { rows: self.choices, width: self.width })
    }
}

/// The size of the graph that decodes `sequences`: exact up to 16, and then four sizes to each
/// doubling. So padding is under a fifth of a batch, and never takes it to a product's next tile.
pub(super) fn bucket(sequences: usize, max_sequences: usize) -> usize {
    let spacing = if sequences <= 16 { 1 } else { sequences.next_power_of_two() / 8 };
    sequences.next_multiple_of(spacing).min(max_sequences)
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

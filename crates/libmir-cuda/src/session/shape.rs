//! The shape of a step, which decides its launches.

use libmir_runtime::backend::{Positions, Step};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// Both count any padding.
    pub sequences: usize,
    pub rows: usize,
    /// The rows that leave the last layer. Once all keys and values are stored, only each sequence's
    /// last goes on, unless some other is read back.
    pub final_rows: usize,
    pub is_adjusted: bool,
}

impl Shape {
    pub fn of(step: &Step, max_sequences: usize, is_adjusted: bool) -> Self {
        let (sequences, rows) = (step.sequences.len(), step.rows());
        if rows == sequences {
            return Self::uniform(bucket(sequences, max_sequences), is_adjusted);
        }
        let reads_all = step.sequences.iter().any(|sequence| {
            sequence.scored.is_some() || step.rows_read(sequence).contains(&Some(Positions::All))
        });
        Self { sequences, rows, final_rows: if reads_all { rows } else { sequences }, is_adjusted }
    }

    /// One row for each of so many sequences.
    pub fn uniform(sequences: usize, is_adjusted: bool) -> Self {
        Self { sequences, rows: sequences, final_rows: sequences, is_adjusted }
    }

    /// Only such shapes are few enough for each to have a graph. The others have kernels long enough
    /// not to need one.
    pub fn is_uniform(&self) -> bool {
        self.rows == self.sequences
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

//! A sequence of a checked step.

use libmir_runtime::backend::{Continuation, LastStep, Limits, SequenceStep};
use mircuda_ops::Tail;

use crate::error::Result;

#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub sequence: &'a SequenceStep<'a>,
    /// Present if it goes on from a sampled token.
    pub continuation: Option<Continuation>,
}

impl<'a> Entry<'a> {
    /// Makes the checks that depend on the `last` step.
    pub fn all(
        sequences: &'a [SequenceStep],
        last: &LastStep,
        limits: &Limits,
    ) -> Result<Vec<Self>> {
        let entry = |sequence| {
            let entry = Self { sequence, continuation: last.continuation(sequence)? };
            if entry.slack() > 0 {
                limits.check_table(sequence.table, sequence.first_position() - entry.slack())?;
            }
            Ok(entry)
        };
        sequences.iter().map(entry).collect()
    }

    /// The most drafts that its table may count although the last step rejects them.
    pub fn slack(&self) -> usize {
        self.continuation.map_or(0, |it| it.slack)
    }

    /// Its rows that choose a token.
    pub fn choices(&self) -> usize {
        1 + self.sequence.draft_count()
    }

    pub fn tail(&self) -> Tail {
        Tail { drafts: self.sequence.draft_count(), slack: self.slack() }
    }

    /// The tokens that it has at one of those rows, if so many of its slack are `rejected`.
    pub fn length_at(&self, choice: usize, rejected: usize) -> usize {
        self.sequence.table.token_count() - self.sequence.draft_count() + choice - rejected
    }
}

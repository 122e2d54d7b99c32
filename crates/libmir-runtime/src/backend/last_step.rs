use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::step::{Input, SequenceStep};
use crate::error::{Error, Result};

/// The sequences of an executor's last step, from whose tokens the next one may go on.
#[derive(Clone, Debug, Default)]
pub struct LastStep {
    sequences: FxHashMap<u128, End>,
}

#[derive(Clone, Copy, Debug)]
struct End {
    index: usize,
    /// The position of its sampled token.
    position: usize,
    rejected: usize,
}

impl LastStep {
    /// There has been no step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the last step with one of these sequences. `accepted` counts the drafts that the one at
    /// an index gained.
    pub fn record(&mut self, sequences: &[SequenceStep], accepted: impl Fn(usize) -> usize) {
        self.sequences.clear();
        self.sequences.extend(sequences.iter().enumerate().map(|(index, sequence)| {
            let rejected = sequence.draft_count() - accepted(index);
            let position = sequence.table.token_count() - rejected;
            (sequence.id.as_u128(), End { index, position, rejected })
        }));
    }

    /// The index in the last step of the sequence `id`, whose [sampled](Input::Sampled) token is to
    /// run at `position`. Refuses a token that was sampled for another position, or not at all.
    pub fn sampled(&self, id: Uuid, position: usize) -> Result<usize> {
        let found = self.sequences.get(&id.as_u128()).filter(|end| end.position == position);
        found.map(|end| end.index).ok_or(Error::NotSampled { id, position })
    }

    /// The rejected drafts that the table of a sequence in the next step still counts.
    pub fn overcount(&self, sequence: &SequenceStep) -> usize {
        let end = self.sequences.get(&sequence.id.as_u128());
        let counts_them = |end: &&End| {
            sequence.input == Input::Sampled
                && sequence.first_position() == end.position + end.rejected
        };
        end.filter(counts_them).map_or(0, |end| end.rejected)
    }
}

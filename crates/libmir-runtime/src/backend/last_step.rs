use rustc_hash::FxHashMap;

use super::step::{Input, SequenceStep};
use crate::error::{Error, Result};

/// The sequences of an executor's last step, from whose tokens the next one may go on.
#[derive(Clone, Debug, Default)]
pub struct LastStep {
    number: u64,
    sequences: FxHashMap<u128, End>,
    has_drafts: bool,
}

/// How a sequence goes on from the token that the last step [sampled](Input::Sampled) for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Continuation {
    /// Its place in the last step.
    pub index: usize,
    /// The rejected drafts that its table still counts. Until that step is settled, it is all its drafts.
    pub slack: usize,
}

#[derive(Clone, Copy, Debug)]
struct End {
    index: usize,
    /// Its tokens, with all its drafts.
    length: usize,
    drafts: usize,
    rejected: Option<usize>,
    /// If the length also counts the drafts of an unsettled step before.
    follows: Option<Continuation>,
}

impl LastStep {
    /// There has been no step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the last step with one of these sequences.
    pub fn record(&mut self, sequences: &[SequenceStep]) {
        let earlier = if self.has_drafts { self.clone() } else { Self::new() };
        self.number += 1;
        self.has_drafts = sequences.iter().any(|sequence| sequence.draft_count() > 0);
        self.sequences.clear();
        self.sequences.extend(sequences.iter().enumerate().map(|(index, sequence)| {
            let (mut length, drafts) = (sequence.table.token_count(), sequence.draft_count());
            let follows = earlier.find(sequence).and_then(|(end, continuation)| {
                length -= end.rejected.map_or(0, |_| continuation.slack);
                end.rejected.is_none().then_some(continuation)
            });
            let rejected = (drafts == 0).then_some(0);
            (sequence.id.as_u128(), End { index, length, drafts, rejected, follows })
        }));
    }

    /// Names the last step.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Notes how many drafts the sequence at each index `accepted`, in the step of that `number`.
    pub fn settle(&mut self, number: u64, accepted: impl Fn(usize) -> usize) {
        for end in self.sequences.values_mut() {
            if number == self.number {
                end.rejected = Some(end.drafts - accepted(end.index));
            } else if let Some(earlier) = end.follows.take_if(|_| number + 1 == self.number) {
                end.length -= earlier.slack - accepted(earlier.index);
            }
        }
    }

    /// Nothing for a sequence that brings its tokens. Refuses a token that was sampled for another position, or
    /// not at all.
    pub fn continuation(&self, sequence: &SequenceStep) -> Result<Option<Continuation>> {
        let refusal = || Error::NotSampled { id: sequence.id, position: sequence.first_position() };
        let found =
            || self.find(sequence).map(|(_, continuation)| continuation).ok_or_else(refusal);
        (sequence.input == Input::Sampled).then(found).transpose()
    }

    fn find(&self, sequence: &SequenceStep) -> Option<(End, Continuation)> {
        let end = *self.sequences.get(&sequence.id.as_u128())?;
        let slack = match end.length.checked_sub(sequence.first_position())? {
            _ if sequence.input != Input::Sampled || end.follows.is_some() => return None,
            0 => end.rejected.unwrap_or(end.drafts),
            taken_back => (end.rejected == Some(taken_back)).then_some(0)?,
        };
        Some((end, Continuation { index: end.index, slack }))
    }
}

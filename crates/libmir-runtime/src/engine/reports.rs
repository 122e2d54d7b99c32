//! The rows that a request wants beside its tokens.

use std::ops::Range;

use super::event::Report;
use super::request::RequestOptions;
use crate::backend::{Limits, LogProbabilities, Positions, SequenceStep};
use crate::error::{Error, Result};

/// Each position is reported once, however often preemption makes it run.
pub(super) struct Reports {
    /// The first position whose hidden state is wanted, and the first whose logits are.
    starts: [Option<usize>; 2],
    /// The best tokens of each of the prompt's log-probabilities.
    scores: Option<usize>,
    prompt_length: usize,
    /// The positions that have been asked of the executor.
    asked: usize,
}

/// What one step was asked for.
#[derive(Clone, Default)]
pub(super) struct Asked {
    /// The step's rows.
    rows: usize,
    /// How many of the last ones are wanted as hidden states, and as logits.
    last: [usize; 2],
    /// The rows whose scores are wanted.
    scored: Range<usize>,
}

impl Reports {
    pub fn new(options: &RequestOptions, prompt_length: usize) -> Self {
        let start = |positions| if positions == Positions::All { 0 } else { prompt_length - 1 };
        let starts = [options.hidden_states.map(start), options.logits.map(start)];
        Self { starts, scores: options.prompt_log_probabilities, prompt_length, asked: 0 }
    }

    /// Whether any is wanted of the answer's tokens.
    pub fn cover_answer(&self) -> bool {
        self.starts != [None; 2]
    }

    /// The first position that has to run, whatever the prefix cache holds.
    pub fn first_needed(&self) -> Option<usize> {
        let scores = self.scores.filter(|_| self.asked + 1 < self.prompt_length).map(|_| 0);
        self.starts.into_iter().chain([scores]).flatten().min().map(|first| first.max(self.asked))
    }

    /// Notes that a step runs these `positions`.
    pub fn ask(&mut self, positions: Range<usize>) -> Asked {
        let Range { start, end } = positions;
        let new = start.max(self.asked);
        let last =
            self.starts.map(|first| first.map_or(0, |first| end.saturating_sub(first.max(new))));
        let scored_end = self.scores.map_or(0, |_| end.min(self.prompt_length - 1));
        let scored = if new < scored_end { new - start..scored_end - start } else { 0..0 };
        self.asked = self.asked.max(end);
        Asked { rows: end - start, last, scored }
    }

    /// Adds what was `asked` to the step of a sequence of `tokens`.
    pub fn add_to<'a>(&self, step: &mut SequenceStep<'a>, asked: &Asked, tokens: &'a [u32]) {
        let positions = |rows| if rows > 1 { Positions::All } else { Positions::Last };
        [step.hidden, step.logits] = asked.last.map(|rows| (rows > 0).then(|| positions(rows)));
        let scored = || &tokens[step.first_position() + 1..][..asked.scored.end];
        step.scored = self.scores.filter(|_| !asked.scored.is_empty()).map(|best| (scored(), best));
    }
}

impl Asked {
    /// Takes its rows from the front of a step's `values`. `scores` are its sequence's.
    pub fn collect(
        &self,
        values: &mut &[f32],
        scores: &[LogProbabilities],
        limits: &Limits,
    ) -> Result<Option<Report>> {
        if self.last == [0; 2] && self.scored.is_empty() {
            return Ok(None);
        }
        let mut take = |wanted: usize, width: usize| {
            let sent = if wanted > 1 { self.rows } else { wanted };
            let rows = values.split_off(..sent * width).ok_or(Error::NotReported)?;
            Ok(rows[(sent - wanted) * width..].to_vec())
        };
        Ok(Some(Report {
            hidden_states: take(self.last[0], limits.hidden_size)?,
            logits: take(self.last[1], limits.vocabulary)?,
            prompt_log_probabilities: scores
                .get(self.scored.clone())
                .ok_or(Error::NotReported)?
                .into(),
        }))
    }
}

//! From a step's hidden states to its output.

use libmir_runtime::backend::{
    Limits, LogProbabilities, Positions, SequenceStep, Step, StepOutput,
};

use super::state::ReferenceSession;
use crate::{choice::Choice, error::Result, logits::log_probabilities};

/// Rows of logits that are held at a time while a prompt is scored.
const SCORED_ROWS: usize = 64;

impl ReferenceSession {
    /// Chooses each sequence's tokens, and gathers the rows that it asks for.
    pub(super) fn conclude(&self, step: &Step, mut hidden: &[f32]) -> Result<StepOutput> {
        let Limits { hidden_size, vocabulary, sampled_vocabulary, .. } = self.limits;
        let rows = step.sequences.iter().map(|it| hidden.split_off(..it.rows() * hidden_size));
        let hidden: Vec<_> = rows.flatten().collect();
        // Each of these rows may choose a token. One product serves them all.
        let choosing = step.sequences.iter().zip(&hidden);
        let choosing: Vec<_> =
            choosing.map(|(it, rows)| &rows[(it.input.rows() - 1) * hidden_size..]).collect();
        let logits = self.model.logits(&choosing.concat())?;

        let (mut output, mut logits) = (StepOutput::default(), logits.chunks(vocabulary));
        for ((sequence, hidden), choosing) in step.sequences.iter().zip(hidden).zip(choosing) {
            let logits: Vec<_> = logits.by_ref().take(1 + sequence.drafts.len()).collect();
            let sampled = logits.iter().map(|row| &row[..sampled_vocabulary]);
            let choice =
                Choice::new(sequence, sampled, |length| self.pool.ids(sequence.table, length));
            let (last, [read_hidden, read_logits]) =
                (choice.accepted.len(), step.rows_read(sequence));
            match read_hidden {
                Some(Positions::Last) => {
                    output.values.extend(&choosing[last * hidden_size..][..hidden_size])
                }
                Some(Positions::All) => output.values.extend(hidden),
                None => {}
            }
            match read_logits {
                Some(Positions::Last) => output.values.extend(logits[last]),
                Some(Positions::All) => output.values.extend(self.model.logits(hidden)?),
                None => {}
            }
            output.scores.push(self.score(sequence, hidden)?);
            output.accepted.push(choice.accepted);
            output.tokens.push(choice.token);
            output.log_probabilities.push(choice.log_probabilities);
            output.candidates.push(choice.candidates);
        }
        Ok(output)
    }

    fn score(&self, sequence: &SequenceStep, hidden: &[f32]) -> Result<Vec<LogProbabilities>> {
        let Limits { hidden_size, vocabulary, sampled_vocabulary, .. } = self.limits;
        let ((tokens, best), mut scores) = (sequence.scored.unwrap_or_default(), Vec::new());
        for (tokens, hidden) in
            tokens.chunks(SCORED_ROWS).zip(hidden.chunks(SCORED_ROWS * hidden_size))
        {
            let logits = self.model.logits(&hidden[..tokens.len() * hidden_size])?;
            scores.extend(logits.chunks(vocabulary).zip(tokens).map(|(row, &token)| {
                log_probabilities(&row[..sampled_vocabulary], token, best)
                    .unwrap_or_else(LogProbabilities::impossible)
            }));
        }
        Ok(scores)
    }
}

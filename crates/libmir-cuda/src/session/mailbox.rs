use libmir_runtime::backend::{self, LogProbabilities, NO_TOKEN, SequenceStep, StepOutput};
use mircuda::{Context, PinnedBuffer, Stream};
use mircuda_ops::{Candidate, MAX_CANDIDATES};

use super::choice::Choices;
use super::reports::Reports;
use crate::error::Result;
use crate::sampling;

/// The lengths of the lists that a sequence wants beside its token.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wanted {
    pub candidates: usize,
    pub log_probabilities: Option<usize>,
}

impl Wanted {
    pub fn by(sequence: &SequenceStep, vocabulary: usize) -> Self {
        Self {
            candidates: sampling::candidate_count(sequence.sampling, vocabulary),
            log_probabilities: sequence.log_probabilities.map(|count| count.min(vocabulary)),
        }
    }
}

/// Pinned memory that receives one step's results while later steps run.
#[derive(Debug)]
pub(super) struct Mailbox {
    wanted: Vec<Wanted>,
    tokens: PinnedBuffer<u32>,
    candidates: PinnedBuffer<Candidate>,
    chosen_scores: PinnedBuffer<f32>,
    best_scores: PinnedBuffer<Candidate>,
    pub reports: Reports,
}

impl Mailbox {
    pub fn new(context: &Context, max_sequences: usize) -> Result<Self> {
        Ok(Self {
            wanted: Vec::new(),
            tokens: PinnedBuffer::new(context, max_sequences)?,
            candidates: PinnedBuffer::new(context, max_sequences * MAX_CANDIDATES)?,
            chosen_scores: PinnedBuffer::new(context, max_sequences)?,
            best_scores: PinnedBuffer::new(context, max_sequences * MAX_CANDIDATES)?,
            reports: Reports::default(),
        })
    }

    /// Enqueues the copy of the tokens, and of the lists that any sequence wants.
    pub fn post_choices(
        &mut self,
        stream: &Stream,
        choices: &Choices,
        wanted: &[Wanted],
    ) -> Result<()> {
        wanted.clone_into(&mut self.wanted);
        let (rows, listed) = (wanted.len(), wanted.len() * MAX_CANDIDATES);
        stream.copy_prefix_to_host(&choices.tokens, &mut self.tokens, rows)?;
        if self.has_candidates() {
            stream.copy_prefix_to_host(&choices.candidates, &mut self.candidates, listed)?;
        }
        if self.has_scores() {
            stream.copy_prefix_to_host(&choices.chosen_scores, &mut self.chosen_scores, rows)?;
            stream.copy_prefix_to_host(&choices.best_scores, &mut self.best_scores, listed)?;
        }
        Ok(())
    }

    /// Waits for the copies.
    pub fn collect(&self) -> Result<StepOutput> {
        let mut output = StepOutput::default();
        output.tokens = self.tokens.as_slice()?[..self.wanted.len()].to_vec();
        output.candidates = self.candidates(&output.tokens)?;
        output.log_probabilities = self.log_probabilities()?;
        self.reports.collect(&mut output).map(|()| output)
    }

    fn has_candidates(&self) -> bool {
        self.wanted.iter().any(|wanted| wanted.candidates > 0)
    }

    fn has_scores(&self) -> bool {
        self.wanted.iter().any(|wanted| wanted.log_probabilities.is_some())
    }

    fn candidates(&self, tokens: &[u32]) -> Result<Vec<Vec<backend::Candidate>>> {
        if !self.has_candidates() {
            return Ok(vec![Vec::new(); tokens.len()]);
        }
        let rows = self.candidates.as_slice()?.chunks(MAX_CANDIDATES).zip(&self.wanted).zip(tokens);
        let lists = rows.map(|((list, wanted), &token)| {
            sampling::unmasked(&list[..if token == NO_TOKEN { 0 } else { wanted.candidates }])
        });
        Ok(lists.collect())
    }

    fn log_probabilities(&self) -> Result<Vec<Option<LogProbabilities>>> {
        if !self.has_scores() {
            return Ok(vec![None; self.wanted.len()]);
        }
        let lists = self.best_scores.as_slice()?.chunks(MAX_CANDIDATES);
        let rows = lists.zip(self.chosen_scores.as_slice()?).zip(&self.wanted);
        let scores = rows.map(|((best, &chosen), wanted)| {
            sampling::log_probabilities(chosen, &best[..wanted.log_probabilities?])
        });
        Ok(scores.collect())
    }
}

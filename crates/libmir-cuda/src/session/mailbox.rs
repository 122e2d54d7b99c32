use std::time::Duration;

use libmir_runtime::backend::{
    AcceptedDraft, Limits, LogProbabilities, NO_TOKEN, SequenceStep, StepOutput,
};
use mircuda::{Context, Event, PinnedBuffer, Stream};
use mircuda_ops::{Candidate, MAX_CANDIDATES};

use super::choice::Choices;
use super::reports::Reports;
use crate::error::Result;
use crate::plan::sizes::choice_rows;
use crate::sampling;

/// A sequence's drafts, and the lengths of the lists that it wants beside its tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wanted {
    pub drafts: usize,
    pub candidates: usize,
    pub log_probabilities: Option<usize>,
}

impl Wanted {
    pub fn by(sequence: &SequenceStep, vocabulary: usize) -> Self {
        Self {
            drafts: sequence.draft_count(),
            candidates: sampling::candidate_count(sequence.sampling, vocabulary),
            log_probabilities: sequence.log_probabilities.map(|count| count.min(vocabulary)),
        }
    }
}

/// Pinned memory that receives one step's results while later steps run.
#[derive(Debug)]
pub(super) struct Mailbox {
    /// The number of that step.
    pub step: u64,
    /// Its start and its end, in a session that takes drafts.
    times: Option<[Event; 2]>,
    /// The host's time for its kernels, if its start was recorded.
    pub launch_time: Option<Duration>,
    wanted: Vec<Wanted>,
    accepted: PinnedBuffer<u32>,
    tokens: PinnedBuffer<u32>,
    candidates: PinnedBuffer<Candidate>,
    chosen_scores: PinnedBuffer<f32>,
    best_scores: PinnedBuffer<Candidate>,
    pub reports: Reports,
}

impl Mailbox {
    pub fn new(context: &Context, limits: &Limits) -> Result<Self> {
        let choices = choice_rows(limits);
        let times = || Result::<_>::Ok([Event::timed(context)?, Event::timed(context)?]);
        Ok(Self {
            step: 0,
            times: (limits.max_drafts > 0).then(times).transpose()?,
            launch_time: None,
            wanted: Vec::new(),
            accepted: PinnedBuffer::new(context, limits.max_sequences)?,
            tokens: PinnedBuffer::new(context, choices)?,
            candidates: PinnedBuffer::new(context, choices * MAX_CANDIDATES)?,
            chosen_scores: PinnedBuffer::new(context, choices)?,
            best_scores: PinnedBuffer::new(context, choices * MAX_CANDIDATES)?,
            reports: Reports::default(),
        })
    }

    /// What is to be recorded ahead of the step's kernels.
    pub fn start(&self) -> Option<&Event> {
        self.times.as_ref().map(|[start, _]| start)
    }

    /// Enqueues the copy of the tokens, and of the lists that any sequence wants.
    pub fn post_choices(
        &mut self,
        stream: &Stream,
        choices: &Choices,
        wanted: &[Wanted],
    ) -> Result<()> {
        wanted.clone_into(&mut self.wanted);
        let rows = wanted.iter().map(|wanted| 1 + wanted.drafts).sum();
        let listed = rows * MAX_CANDIDATES;
        self.times.iter().try_for_each(|[_, end]| stream.record(end))?;
        stream.copy_prefix_to_host(choices.chosen(self.has_drafts()), &mut self.tokens, rows)?;
        if self.has_drafts() {
            stream.copy_prefix_to_host(&choices.accepted, &mut self.accepted, wanted.len())?;
        }
        if wanted.iter().any(|wanted| wanted.candidates > 0) {
            stream.copy_prefix_to_host(&choices.candidates, &mut self.candidates, listed)?;
        }
        if wanted.iter().any(|wanted| wanted.log_probabilities.is_some()) {
            stream.copy_prefix_to_host(&choices.chosen_scores, &mut self.chosen_scores, rows)?;
            stream.copy_prefix_to_host(&choices.best_scores, &mut self.best_scores, listed)?;
        }
        Ok(())
    }

    /// Waits for the copies.
    pub fn collect(&self) -> Result<StepOutput> {
        let (tokens, candidates) = (self.tokens.as_slice()?, self.candidates.as_slice()?);
        let (chosen, best) = (self.chosen_scores.as_slice()?, self.best_scores.as_slice()?);
        let (verdicts, mut output, mut first) =
            (self.accepted.as_slice()?, StepOutput::default(), 0);
        let has_drafts = self.has_drafts();
        for (wanted, &accepted) in self.wanted.iter().zip(verdicts) {
            let scores = |choice: usize| -> Option<LogProbabilities> {
                sampling::log_probabilities(
                    chosen[choice],
                    &best[choice * MAX_CANDIDATES..][..wanted.log_probabilities?],
                )
            };
            let last = first + wanted.drafts.min(accepted as usize);
            let drafts = (first..last)
                .map(|it| AcceptedDraft { token: tokens[it], log_probabilities: scores(it) });
            output.accepted.extend(has_drafts.then(|| drafts.collect()));
            output.tokens.push(tokens[last]);
            output.log_probabilities.push(scores(last));
            let listed = if tokens[last] == NO_TOKEN { 0 } else { wanted.candidates };
            output
                .candidates
                .push(sampling::unmasked(&candidates[last * MAX_CANDIDATES..][..listed]));
            first += 1 + wanted.drafts;
        }
        output.duration = self.duration()?;
        self.reports.collect(&mut output).map(|()| output)
    }

    /// A step that may have waited for the host says nothing of what its graph will take.
    fn duration(&self) -> Result<Option<Duration>> {
        let Some(([start, end], host)) = self.times.as_ref().zip(self.launch_time) else {
            return Ok(None);
        };
        Ok(Some(end.elapsed_since(start)?).filter(|&device| device > host + host / 4))
    }

    fn has_drafts(&self) -> bool {
        self.wanted.iter().any(|wanted| wanted.drafts > 0)
    }
}

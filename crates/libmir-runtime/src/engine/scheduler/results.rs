//! Takes what a step has produced.

use rayon::prelude::*;

use super::Scheduler;
use super::plan::{Part, PlannedStep};
use crate::backend::{AcceptedDraft, LogProbabilities, NO_TOKEN, StepOutput};
use crate::engine::event::{Event, FinishReason, Report};
use crate::engine::rules::Rules;
use crate::error::{Error, Result};
use crate::kv::Content;

/// One sequence's share of a step's output.
struct Gain {
    accepted: Vec<AcceptedDraft>,
    token: u32,
    log_probabilities: Option<LogProbabilities>,
    report: Result<Option<Report>>,
}

impl Scheduler {
    /// Takes the results of the oldest step in flight.
    pub fn complete(&mut self, step: &PlannedStep, mut output: StepOutput) -> Result<()> {
        self.events.reserve(step.parts.len());
        self.measure(step, &output);
        let mut values = output.values.as_slice();
        for (index, part) in step.parts.iter().enumerate() {
            let scores = output.scores.get(index).map_or(&[][..], Vec::as_slice);
            let gain = Gain {
                accepted: output.accepted.get_mut(index).map(std::mem::take).unwrap_or_default(),
                token: output.tokens.get(index).copied().unwrap_or(NO_TOKEN),
                log_probabilities: output.log_probabilities.get_mut(index).and_then(Option::take),
                report: part.asked.collect(&mut values, scores, &self.limits),
            };
            let sequence = &mut self.sequences[part.slot];
            sequence.unread -= 1;
            if !sequence.has_ended {
                match self.advance(part, gain).transpose() {
                    Some(outcome) => self.end(part.slot, outcome),
                    None => continue,
                }
            }
            self.retire(part.slot)?;
        }
        self.advance_constraints()
    }

    /// Works out the masks that follow the new tokens. A batch's would outlast a step on one thread.
    fn advance_constraints(&mut self) -> Result<()> {
        let rules = self.sequences.iter_mut().map(|(slot, sequence)| (slot, &mut sequence.rules));
        let behind: Vec<_> = rules.filter(|(_, rules)| rules.is_behind()).collect();
        let limits = &self.limits;
        let advance = |(slot, rules): (_, &mut Rules)| Some((slot, rules.advance(limits).err()?));
        let failures: Vec<_> = match behind.len() {
            0 | 1 => behind.into_iter().filter_map(advance).collect(),
            _ => behind.into_par_iter().filter_map(advance).collect(),
        };
        for (slot, error) in failures {
            self.end(slot, Err(error));
            self.retire(slot)?;
        }
        Ok(())
    }

    /// Fails the requests of a step that is no longer in flight, and whose results are lost.
    pub fn abandon(&mut self, step: &PlannedStep, error: &Error) -> Result<()> {
        for part in &step.parts {
            let sequence = &mut self.sequences[part.slot];
            sequence.unread -= 1;
            if !sequence.has_ended {
                self.end(part.slot, Err(error.clone()));
            }
            self.retire(part.slot)?;
        }
        Ok(())
    }

    /// Says why the answer ends in this step, if it does.
    fn advance(&mut self, part: &Part, gain: Gain) -> Result<Option<FinishReason>> {
        let first = part.length - std::mem::take(&mut self.sequences[part.slot].overcount);
        let drafts = gain.accepted.into_iter().take(part.drafts.count());
        self.settle_drafts(part, drafts.len())?;
        let sequence = &mut self.sequences[part.slot];
        let request = sequence.id;
        self.events.extend(gain.report?.map(|report| Event::Report { request, report }));

        let drafts = drafts.map(|draft| (draft.token, draft.log_probabilities));
        let (mut length, mut outcome) = (first, Ok(None));
        for (index, (token, mut figures)) in
            drafts.chain([(gain.token, gain.log_probabilities)]).enumerate()
        {
            length = first + index;
            // Pages enter the cache only behind this check, so NaN never reaches another request.
            if token == NO_TOKEN {
                return Err(Error::InvalidLogits { tokens: length });
            }
            if length < sequence.tokens.len() {
                break;
            }
            if let Some(figures) = &mut figures {
                figures.top.retain(|best| (best.token as usize) < self.vocabulary);
            }
            sequence.drafting.accepted += usize::from(index > 0);
            outcome = sequence.accept(token, figures, &mut self.events);
            if outcome != Ok(None) {
                break;
            }
        }
        let content = Content::new(&sequence.tokens[..length], &sequence.extras);
        self.cache.commit(&mut sequence.lease, content)?;
        outcome
    }
}

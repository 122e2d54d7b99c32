//! Adds drafts to a step, and settles them.

use std::time::{Duration, Instant};

use super::Scheduler;
use super::plan::{Part, PlannedStep};
use crate::backend::{SequenceStep, StepOutput};
use crate::engine::speculation::{Budget, Trial};
use crate::error::Result;

impl Scheduler {
    /// Decides how many drafts each running sequence should get, if the executor takes any.
    pub(super) fn allot_drafts(&mut self) -> Option<Budget> {
        let budget = (self.limits.max_drafts > 0).then(|| self.pace.budget(self.running.len()))?;
        let started = Instant::now();
        for &slot in &self.running {
            let sequence = &mut self.sequences[slot];
            sequence.drafting.allot(budget, &self.limits);
            if sequence.pending_rows() == 1 {
                sequence.drafting.guess(&sequence.tokens, &self.limits);
            }
        }
        self.drafting_time += started.elapsed();
        Some(budget)
    }

    /// Drafts take only the rows and the blocks that nothing else wants.
    pub(super) fn add_drafts(&mut self, step: &mut PlannedStep, budget: Budget) {
        let started = Instant::now();
        step.spare_rows = step.spare_rows.min(self.limits.max_step_drafts);
        for part in &mut step.parts {
            let sequence = &mut self.sequences[part.slot];
            sequence.drafting.allot(budget, &self.limits);
            let blocks = step.spare_blocks + self.cache.blocks_to_grow(&sequence.lease, part.rows);
            let wanted = part.rows + step.spare_rows.min(self.limits.max_drafts);
            let most = self.cache.fitting_tokens(&sequence.lease, wanted, blocks) - part.rows;
            part.drafts = sequence.draft(part.rows, most, &self.limits);
            // Drafts that are made ahead write to blocks from which the step may still have to copy.
            if sequence.rules.is_constrained() && !step.copies.is_empty() {
                part.drafts.own = 0;
            }
            let rows = part.rows + part.drafts.count();
            step.spare_blocks = blocks - self.cache.blocks_to_grow(&sequence.lease, rows);
            step.spare_rows -= part.drafts.count();
        }
        step.drafting_time = std::mem::take(&mut self.drafting_time) + started.elapsed();
        if step.only_decodes() {
            self.pace.begin(step.parts.len(), budget, step.drafts() > 0);
        }
    }

    /// The sequences whose drafts the executor must make ahead of the step, since they need masks.
    pub fn drafting_ahead<'a>(&'a self, step: &'a PlannedStep) -> Vec<SequenceStep<'a>> {
        let parts = step.parts.iter().filter(|part| self.drafts_ahead(part));
        parts.map(|part| self.sequence(part)).collect()
    }

    /// Takes those drafts, which took the time since `started`.
    pub fn take_drafts(
        &mut self,
        step: &mut PlannedStep,
        drafts: Vec<Vec<u32>>,
        started: Instant,
    ) -> Result<()> {
        let mut drafts = drafts.into_iter();
        for part in &mut step.parts {
            if self.drafts_ahead(part) {
                let (sequence, mut tokens) =
                    (&mut self.sequences[part.slot], drafts.next().unwrap_or_default());
                tokens.truncate(part.drafts.own);
                part.drafts = sequence.vet(tokens, &self.limits);
                self.cache.take_back(&mut sequence.lease, part.length + part.drafts.count())?;
            }
        }
        step.drafting_time += started.elapsed();
        Ok(())
    }

    /// Takes back the drafts that a step rejected. A step in flight has moved back over them.
    pub(super) fn settle_drafts(&mut self, part: &Part, accepted: usize) -> Result<()> {
        let (sequence, drafts) = (&mut self.sequences[part.slot], part.drafts.count());
        sequence.drafting.note(drafts, accepted);
        if drafts == 0 {
            return Ok(());
        }
        self.pace.note(drafts, accepted);
        self.totals.drafts[..drafts].iter_mut().for_each(|count| *count += 1);
        self.totals.accepted_drafts[..accepted].iter_mut().for_each(|count| *count += 1);
        let kept = sequence.lease.token_count() - (drafts - accepted);
        sequence.overcount = if sequence.unread > 0 { drafts - accepted } else { 0 };
        self.cache.take_back(&mut sequence.lease, kept)
    }

    pub(super) fn measure(&mut self, step: &PlannedStep, output: &StepOutput) {
        let is_measured = |_: &Duration| self.limits.max_drafts > 0 && step.only_decodes();
        if let Some(duration) = output.duration.filter(is_measured) {
            self.pace.measure(Trial {
                batch: step.parts.len(),
                drafts: step.drafts(),
                accepted: output.accepted.iter().map(Vec::len).sum(),
                duration: duration + step.drafting_time,
            });
        }
    }

    fn drafts_ahead(&self, part: &Part) -> bool {
        part.drafts.own > 0 && self.sequences[part.slot].rules.is_constrained()
    }
}

impl PlannedStep {
    fn only_decodes(&self) -> bool {
        self.parts.iter().all(|part| part.rows == 1)
    }

    fn drafts(&self) -> usize {
        self.parts.iter().map(|part| part.drafts.count()).sum()
    }
}

//! Makes a step's own drafts, and runs no step.

use libmir_runtime::backend::{Draft, SequenceStep, Step};
use mircuda::bf16;

use super::drafter::Observer;
use super::state::CudaModelSession;
use crate::error::Result;

impl CudaModelSession {
    /// What [`draft`](libmir_runtime::backend::Executor::draft) gives, with the drafter's logits. It is a
    /// diagnostic, which waits for each pass.
    pub fn draft_with_logits(&mut self, sequences: &[SequenceStep]) -> Result<Vec<Vec<Draft>>> {
        let (stream, mut passes) = (self.stream.clone(), Vec::new());
        let tokens = self.draft_ahead(sequences, &mut |logits| {
            Ok(stream.read(logits).map(|it| passes.push(it))?)
        })?;
        let footprint = self.model.footprint();
        let width = footprint.drafter.as_ref().map_or(0, |it| it.logit_width());
        let (mut first_choice, mut all) = (0, Vec::new());
        for (index, (sequence, tokens)) in sequences.iter().zip(tokens).enumerate() {
            let draft = |(number, token)| {
                let (pass, row) = match footprint.mask_token() {
                    Some(_) => (0, first_choice + 1 + number),
                    None => (number, index),
                };
                let logits = passes.get(pass).map_or(&[][..], |it| &it[row * width..][..width]);
                Draft { token, logits: logits.iter().copied().map(bf16::to_f32).collect() }
            };
            all.push(tokens.into_iter().enumerate().map(draft).collect());
            first_choice += 1 + sequence.draft_count();
        }
        Ok(all)
    }

    pub(super) fn draft_ahead(
        &mut self,
        sequences: &[SequenceStep],
        observe: Observer,
    ) -> Result<Vec<Vec<u32>>> {
        let step = Step::new(sequences);
        let (entries, shape) = self.check(&step)?;
        if shape.passes == 0 {
            return Ok(vec![Vec::new(); sequences.len()]);
        }
        let Self { stream, lanes, runner, .. } = self;
        lanes.upload(|inputs, transfers| inputs.upload(transfers, &step, &entries, shape))?;
        let tails = lanes.look_ahead(stream, |inputs, previous| {
            runner.draft(inputs, &previous.tokens, observe)?;
            Ok(stream.read(&inputs.lists()?.tail_tokens)?)
        })?;
        let mut tails = tails.as_slice();
        let own = entries.iter().filter_map(|it| {
            Some(tails.split_off(..it.choices())?[1..][..it.sequence.own_drafts].to_vec())
        });
        Ok(own.collect())
    }
}

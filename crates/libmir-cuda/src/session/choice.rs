//! The end of a step: from logits to tokens and their log-probabilities.

use libmir_runtime::backend::{Limits, NO_TOKEN};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Adjuster, AdjusterOperands, Candidate, MAX_CANDIDATES, Sampler, SamplerOperands, SamplerRow,
    Scorer, ScorerOperands,
};

use super::inputs::Inputs;
use crate::backend::CudaBackend;
use crate::error::Result;
use crate::plan::sizes::spare_logit_rows;

/// What a step chose for each of its sequences.
#[derive(Debug)]
pub(super) struct Choices {
    pub tokens: DeviceBuffer<u32>,
    pub candidates: DeviceBuffer<Candidate>,
    /// The log-probabilities of the tokens, and of the best ones.
    pub chosen_scores: DeviceBuffer<f32>,
    pub best_scores: DeviceBuffer<Candidate>,
}

impl Choices {
    pub fn new(backend: &CudaBackend, sequences: usize) -> Result<Self> {
        let (pool, stream) = (backend.pool(), backend.stream());
        Ok(Self {
            tokens: pool.upload(stream, &vec![NO_TOKEN; sequences])?,
            candidates: pool.allocate(stream, sequences * MAX_CANDIDATES)?,
            chosen_scores: pool.allocate(stream, sequences)?,
            best_scores: pool.allocate(stream, sequences * MAX_CANDIDATES)?,
        })
    }
}

#[derive(Debug)]
pub(super) struct Chooser {
    adjuster: Adjuster,
    sampler: Sampler,
    scorer: Scorer,
    vocabulary: usize,
    /// Holds the adjusted logits, so that the model's own stay as they are. Between steps it is free.
    pub spare_logits: DeviceBuffer<bf16>,
}

impl Chooser {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        Ok(Self {
            adjuster: Adjuster::compile(compiler)?,
            sampler: Sampler::prepare(compiler, pool, stream)?,
            scorer: Scorer::compile(compiler)?,
            vocabulary: limits.sampled_vocabulary,
            spare_logits: pool.allocate(stream, spare_logit_rows(limits) * limits.vocabulary)?,
        })
    }

    /// Enqueues the three launches of an adjusted step.
    pub fn choose(
        &mut self,
        stream: &Stream,
        logits: &DeviceBuffer<bf16>,
        inputs: &Inputs,
        token_ids: &DeviceBuffer<u32>,
        choices: &mut Choices,
    ) -> Result<()> {
        let (rows, vocabulary) = (inputs.lists()?.sampling()?, self.vocabulary);
        let adjustments = &inputs.adjustments;

        let mut adjusted = self.spare_logits.view(..logits.len())?;
        let mut adjustment = AdjusterOperands {
            logits,
            vocabulary,
            rows: &adjustments.rows.device().view(..rows.len())?,
            batch: &inputs.batches[0],
            token_ids,
            masks: Some(adjustments.masks.device()),
            biases: Some(adjustments.biases.device()),
            prefixes: Some(adjustments.prefixes.device()),
            output: &mut adjusted,
        };
        self.adjuster.execute(stream, &mut adjustment)?;
        self.sample(stream, &adjusted, &rows, choices)?;

        let mut scoring = ScorerOperands {
            logits,
            vocabulary,
            rows: &adjustments.scores.device().view(..rows.len())?,
            tokens: &choices.tokens.view(..rows.len())?,
            chosen: &mut choices.chosen_scores.view(..rows.len())?,
            best: &mut choices.best_scores.view(..rows.len() * MAX_CANDIDATES)?,
        };
        Ok(self.scorer.execute(stream, &mut scoring)?)
    }

    pub fn sample(
        &mut self,
        stream: &Stream,
        logits: &DeviceBuffer<bf16>,
        rows: &DeviceBuffer<SamplerRow>,
        choices: &mut Choices,
    ) -> Result<()> {
        let mut operands = SamplerOperands {
            logits,
            vocabulary: self.vocabulary,
            rows,
            tokens: &mut choices.tokens.view(..rows.len())?,
            candidates: Some(&mut choices.candidates.view(..rows.len() * MAX_CANDIDATES)?),
        };
        Ok(self.sampler.execute(stream, &mut operands)?)
    }
}

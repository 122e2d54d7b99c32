//! Drafters that make one draft in each pass.

use libmir_models::{ChainEntry, ChainSpec};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{Batch, Carried};

use super::parts::{Learned, Ranking};
use crate::error::Result;
use crate::session::activations::{Residual, first_rows};
use crate::session::decoder::Tokens;

impl Learned {
    /// Joins each token's embedding with the feature of the row before. Returns the residual stream, and any
    /// direct input of the first mixer.
    pub(super) fn enter_chain(
        &mut self,
        chain: &ChainSpec,
        (batch, tokens): (&Batch, Tokens),
        features: (Option<&DeviceBuffer<bf16>>, &Carried),
    ) -> Result<(Residual<'static>, Option<Residual<'static>>)> {
        let (model, rows, width) = (self.decoder.model.clone(), batch.rows(), self.widths.feature);
        let (weights, norm, stream) = (model.weights(), &self.decoder.norm, &self.stream);
        let (mut half, mut joined) =
            (first_rows(&self.narrow, rows, width)?, first_rows(&self.wide, rows, 2 * width)?);
        let feature_norm = weights.drafting.feature_norm.as_ref();
        self.decoder.look_up(tokens, None, &mut half)?;
        norm.execute_into_part(
            stream,
            (&half, width),
            weights.embedding_norm.as_ref(),
            (&mut joined, 0),
        )?;
        self.moves.shift(stream, batch, features, &mut half)?;
        norm.execute_into_part(stream, (&half, width), feature_norm, (&mut joined, 1))?;

        let mut residual = self.decoder.branches.activations.residual(rows, None)?;
        if let Some(entry) = &weights.drafting.entry {
            self.decoder.branches.project((&joined, None), entry, &mut residual.values)?;
            return Ok((residual, None));
        }
        let weight = feature_norm.filter(|_| chain.entry == ChainEntry::Direct { is_normed: true });
        norm.execute_into_part(stream, (&half, width), weight, (&mut residual.values, 0))?;
        Ok((residual, Some(Residual::of(joined, rows))))
    }

    /// Enqueues what takes the place of the features in the next pass.
    pub(super) fn feed_back(
        &mut self,
        chain: &ChainSpec,
        output: DeviceBuffer<bf16>,
        rows: usize,
    ) -> Result<DeviceBuffer<bf16>> {
        let (model, mut features) = (self.decoder.model.clone(), self.features(rows)?);
        let weights = model.weights();
        match (&weights.drafting.feedback, chain.feeds_normed.then_some(&weights.final_norm)) {
            (Some(feedback), norm) => {
                self.decoder.branches.project((&output, norm), feedback, &mut features)?
            }
            (None, Some(norm)) => {
                self.decoder.norm.execute(&self.stream, &output, norm, &mut features)?
            }
            (None, None) => return Ok(output),
        }
        Ok(features)
    }

    /// Enqueues the search for the best of the `logits`, which are those of so many `rows` of the stream.
    pub(super) fn choose(
        &mut self,
        (stream, rows): (&DeviceBuffer<bf16>, usize),
        logits: &DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<u32>> {
        let model = self.decoder.model.clone();
        let Some((projection, clusters)) = &model.weights().drafting.clusters else {
            return Ok(self.rank((logits, rows), self.head_tokens().count())?.best);
        };
        let mut scores = first_rows(&self.aside, rows, clusters.count)?;
        self.decoder.branches.project(
            (stream, Some(&model.weights().final_norm)),
            projection,
            &mut scores,
        )?;
        let Ranking { mut best, candidates } = self.rank((&scores, rows), clusters.count)?;
        self.guesses.search_clusters(&self.stream, (logits, &candidates), clusters, &mut best)?;
        Ok(best)
    }
}

//! Drafters that fill in a block of masks in one pass.

use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{Batch, Convolution};

use super::parts::{Learned, Ranking};
use crate::error::Result;
use crate::model::{Branch, ConvolutionWeights};
use crate::session::activations::{Residual, first_rows};
use crate::session::decoder::{Decoder, Pass, Tokens};

impl Learned {
    /// Enqueues the pass, and returns each row's logits and its guess.
    pub(super) fn fill_block(
        &mut self,
        pass: Pass,
        tokens: Tokens,
    ) -> Result<(DeviceBuffer<bf16>, DeviceBuffer<u32>)> {
        let (model, batch, rows) = (self.decoder.model.clone(), &pass.batches[0], tokens.ids.len());
        let (weights, embedded) = (model.weights(), self.decoder.embed(tokens, None)?);
        let output = match weights.drafting.convolutions.is_empty() {
            true => self.decoder.run(pass, (embedded, None), |_, _| Ok(()))?,
            false => self.run_convolved(pass, embedded)?,
        };
        let logits = self.logits(&output, rows)?;
        let Ranking { mut best, candidates } =
            self.rank((&logits, rows), self.head_tokens().count())?;
        if let Some((projection, codebooks)) = &weights.drafting.selector {
            let mut contexts = first_rows(&self.aside, rows, projection.output_features)?;
            self.decoder.branches.project(
                (&output, Some(&weights.final_norm)),
                projection,
                &mut contexts,
            )?;
            let (first, tables) =
                ((batch, tokens.ids, tokens.sampled), (codebooks, self.head_tokens()));
            self.guesses.select_path(
                &self.stream,
                first,
                (&candidates, &contexts),
                tables,
                &mut best,
            )?;
        }
        Ok((logits, best))
    }

    /// Enqueues each layer's keys and values of the features.
    pub(super) fn learn_block(
        &mut self,
        mut pass: Pass,
        features: &DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (model, rows) = (self.decoder.model.clone(), pass.batches[0].rows());
        let norm = model.weights().drafting.feature_norm.as_ref();
        for layer @ (_, it) in model.weights().layers.iter().enumerate() {
            let mut heads =
                self.decoder.branches.enter_with((features, norm), rows, &it.attention)?;
            self.decoder.mix(&mut pass, layer, &mut heads, false)?;
        }
        Ok(())
    }

    fn run_convolved(
        &mut self,
        mut pass: Pass,
        mut residual: Residual,
    ) -> Result<DeviceBuffer<bf16>> {
        let (model, batch) = (self.decoder.model.clone(), &pass.batches[0]);
        let (layers, convolutions) =
            (&model.weights().layers, &model.weights().drafting.convolutions);
        for (layer @ (_, it), around) in layers.iter().enumerate().zip(convolutions.chunks(2)) {
            self.add_branch(
                batch,
                &mut residual,
                (&it.attention, &around[0]),
                |decoder, mut heads| decoder.mix(&mut pass, layer, &mut heads, true),
            )?;
            if let Some(mlp) = &it.mlp {
                self.add_branch(batch, &mut residual, (mlp, &around[1]), |_, activated| {
                    Ok(activated)
                })?;
            }
        }
        Ok(residual.values)
    }

    /// Enqueues a branch between its two convolutions. `inner` leads from its first projection to its last.
    fn add_branch(
        &mut self,
        batch: &Batch,
        residual: &mut Residual,
        (branch, &ConvolutionWeights { taps, ref base, ref change }): (
            &Branch,
            &ConvolutionWeights,
        ),
        inner: impl FnOnce(&mut Decoder, DeviceBuffer<bf16>) -> Result<DeviceBuffer<bf16>>,
    ) -> Result<()> {
        let Self { decoder, stream, moves, .. } = self;
        let rows = residual.rows;
        let (mut normed, mut mixed) = (
            decoder.branches.activations.normed(rows)?,
            decoder.branches.activations.unnormed(rows)?,
        );
        let (mut changes, width) =
            (first_rows(&self.aside, rows, change.output_features)?, normed.len() / rows);
        decoder.norm.execute_into_part(
            stream,
            (&residual.values, width),
            branch.input_norm.as_deref(),
            (&mut normed, 0),
        )?;
        decoder.branches.project((&normed, None), change, &mut changes)?;

        let half = |is_exit| Convolution { taps, base, changes: &changes, is_exit };
        moves.convolve(stream, batch, (&normed, &half(false)), &mut mixed)?;
        let entered = decoder.branches.enter_with((&mixed, None), rows, branch)?;
        let values = inner(decoder, entered)?;
        decoder.branches.project((&values, None), &branch.output, &mut mixed)?;
        Ok(moves.convolve(stream, batch, (&mixed, &half(true)), &mut residual.values)?)
    }
}

use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::RmsNorm;

use crate::model::{Branch, Weights};
use crate::{CudaBackend, Result};

/// The first `rows` rows of a buffer.
pub(super) fn first_rows(
    buffer: &DeviceBuffer<bf16>,
    rows: usize,
    width: usize,
) -> Result<DeviceBuffer<bf16>> {
    Ok(buffer.view(..rows * width)?)
}

/// The buffers between a step's kernels. They never move, so graphs and eager steps share them.
#[derive(Debug)]
pub(super) struct Activations {
    norm: RmsNorm,
    hidden_size: usize,
    residual: DeviceBuffer<bf16>,
    /// A product's input, once it is normed or put in the weight's column order.
    scratch: DeviceBuffer<bf16>,
    /// A branch's output on its way to a norm.
    unnormed: DeviceBuffer<bf16>,
    /// The output of a branch's first projection.
    projected: DeviceBuffer<bf16>,
    attended: DeviceBuffer<bf16>,
}

impl Activations {
    pub fn new(backend: &CudaBackend, weights: &Weights, rows: usize) -> Result<Self> {
        let [residual, scratch, unnormed, projected, attended] = Self::widths(weights)
            .map(|width| backend.pool().allocate(backend.stream(), rows.saturating_mul(width)));
        Ok(Self {
            norm: RmsNorm::compile(backend.compiler())?,
            hidden_size: weights.spec.hidden_size,
            residual: residual?,
            scratch: scratch?,
            unnormed: unnormed?,
            projected: projected?,
            attended: attended?,
        })
    }

    pub fn bytes(weights: &Weights, rows: usize) -> usize {
        rows.saturating_mul(Self::widths(weights).iter().sum::<usize>() * size_of::<bf16>())
    }

    fn widths(weights: &Weights) -> [usize; 5] {
        let branches =
            || weights.layers.iter().flat_map(|layer| [&layer.attention, &layer.feed_forward]);
        let widest = |width: fn(&Branch) -> usize| branches().map(width).max().unwrap_or(0);
        let hidden_size = weights.spec.hidden_size;
        let attended = weights.layers.iter().map(|layer| layer.attention.output.input_features);
        [
            hidden_size,
            widest(|branch| branch.output.scratch_features()).max(hidden_size),
            widest(|branch| {
                branch.output_norm.as_ref().map_or(0, |_| branch.output.output_features)
            }),
            widest(|branch| branch.input.output_features),
            attended.max().unwrap_or(0),
        ]
    }

    pub fn residual(&self, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.residual, rows, self.hidden_size)
    }

    pub fn attended(&self, branch: &Branch, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.attended, rows, branch.output.input_features)
    }

    /// Norms the residual stream and runs the branch's first projection.
    pub fn enter(
        &mut self,
        stream: &Stream,
        branch: &Branch,
        rows: usize,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut projected = first_rows(&self.projected, rows, branch.input.output_features)?;
        let (residual, norm) = (self.residual(rows)?, Some(&branch.input_norm));
        branch.input.execute(stream, &residual, norm, &mut self.scratch, &mut projected)?;
        Ok(projected)
    }

    /// Runs the branch's last projection and adds it to the residual stream.
    pub fn leave(
        &mut self,
        stream: &Stream,
        branch: &Branch,
        input: &DeviceBuffer<bf16>,
        rows: usize,
    ) -> Result<()> {
        let (projection, mut residual) = (&branch.output, self.residual(rows)?);
        let Some(norm) = &branch.output_norm else {
            return projection.execute(stream, input, None, &mut self.scratch, &mut residual);
        };
        let mut output = first_rows(&self.unnormed, rows, self.hidden_size)?;
        projection.execute(stream, input, None, &mut self.scratch, &mut output)?;
        Ok(self.norm.accumulate(stream, &output, norm, &mut residual)?)
    }

    /// Runs the final norm and the head on rows of the residual stream.
    pub fn logits(
        &mut self,
        stream: &Stream,
        weights: &Weights,
        values: &DeviceBuffer<bf16>,
        logits: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        weights.head.execute(stream, values, Some(&weights.final_norm), &mut self.scratch, logits)
    }

    /// Runs the final norm alone on rows of the residual stream.
    pub fn hidden(
        &mut self,
        stream: &Stream,
        weights: &Weights,
        values: &DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut hidden = self.scratch.view(..values.len())?;
        self.norm.execute(stream, values, &weights.final_norm, &mut hidden)?;
        Ok(hidden)
    }
}

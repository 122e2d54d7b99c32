use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{LinearOutput, NormWeight, RmsNorm};

use crate::model::{Branch, Layer, OutputNorm, Projection, Weights};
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
    /// The output of attention. After it, the sum of an MLP and the experts beside it.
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
        let hidden_size = weights.spec.hidden_size;
        let widest = |width: fn(&Branch) -> usize| {
            weights.layers.iter().flat_map(Layer::branches).map(width).fold(0, usize::max)
        };
        let attended = weights.layers.iter().map(|layer| layer.attention.output.input_features);
        [
            hidden_size,
            widest(|branch| branch.output.scratch_features()).max(hidden_size),
            hidden_size,
            widest(|branch| branch.input.output_features),
            attended.fold(hidden_size, usize::max),
        ]
    }

    pub fn residual(&self, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.residual, rows, self.hidden_size)
    }

    pub fn unnormed(&self, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.unnormed, rows, self.hidden_size)
    }

    pub fn attended(&self, branch: &Branch, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.attended, rows, branch.output.input_features)
    }

    /// Norms the residual stream and projects it.
    pub fn project<Out: LinearOutput>(
        &mut self,
        stream: &Stream,
        projection: &Projection,
        norm: &NormWeight,
        rows: usize,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        projection.execute(stream, &self.residual(rows)?, Some(norm), &mut self.scratch, output)
    }

    /// Runs the branch's norm and first projection.
    pub fn enter(
        &mut self,
        stream: &Stream,
        branch: &Branch,
        rows: usize,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut projected = first_rows(&self.projected, rows, branch.input.output_features)?;
        self.project(stream, &branch.input, &branch.input_norm, rows, &mut projected)?;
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
        let mut output =
            if branch.output_norm.is_some() { self.unnormed(rows)? } else { self.residual(rows)? };
        branch.output.execute(stream, input, None, &mut self.scratch, &mut output)?;
        branch
            .output_norm
            .as_ref()
            .map_or(Ok(()), |norm| self.add_normed(stream, &output, norm, rows))
    }

    pub fn add_normed(
        &mut self,
        stream: &Stream,
        values: &DeviceBuffer<bf16>,
        norm: &OutputNorm,
        rows: usize,
    ) -> Result<()> {
        Ok(self.norm.accumulate(
            stream,
            values,
            &norm.weight,
            norm.residual_scale,
            &mut self.residual(rows)?,
        )?)
    }

    /// Runs an MLP beside experts whose sum is in `unnormed`, and adds both to the residual stream.
    pub fn merge_beside(
        &mut self,
        stream: &Stream,
        mlp: &Branch,
        mlp_norm: &NormWeight,
        experts_norm: &NormWeight,
        rows: usize,
    ) -> Result<()> {
        let (mut unnormed, mut sum) =
            (self.unnormed(rows)?, first_rows(&self.attended, rows, self.hidden_size)?);
        self.norm.execute(stream, &unnormed, experts_norm, &mut sum)?;
        let activated = self.enter(stream, mlp, rows)?;
        mlp.output.execute(stream, &activated, None, &mut self.scratch, &mut unnormed)?;
        self.norm.accumulate(stream, &unnormed, mlp_norm, 1.0, &mut sum)?;
        mlp.output_norm.as_ref().map_or(Ok(()), |norm| self.add_normed(stream, &sum, norm, rows))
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

use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    BranchOutput, JoinOperands, LinearInput, LinearOutput, LinearScratch, NormWeight, NormedOutput,
    ResidualJoin, RmsNorm,
};

use crate::model::{Branch, Entrance, Layer, OutputNorm, Weights};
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
    join: ResidualJoin,
    hidden_size: usize,
    residual: DeviceBuffer<bf16>,
    /// The residual stream after the next branch's norm, while `is_normed`.
    normed: DeviceBuffer<bf16>,
    is_normed: bool,
    is_deterministic: bool,
    pub scratch: LinearScratch,
    /// A branch's output on its way to a norm.
    unnormed: DeviceBuffer<bf16>,
    /// The output of a branch's first projection.
    projected: DeviceBuffer<bf16>,
    /// The output of attention. After it, that of an MLP beside experts.
    attended: DeviceBuffer<bf16>,
}

impl Activations {
    pub fn new(
        backend: &CudaBackend,
        layers: &[Layer],
        hidden_size: usize,
        rows: usize,
        is_deterministic: bool,
    ) -> Result<Self> {
        let scratch = LinearScratch::new(
            backend.pool(),
            backend.stream(),
            rows,
            Self::scratch_width(layers, hidden_size),
        )?;
        let [residual, normed, unnormed, projected, attended] = Self::widths(layers, hidden_size)
            .map(|width| backend.pool().allocate(backend.stream(), rows.saturating_mul(width)));
        Ok(Self {
            norm: RmsNorm::compile(backend.compiler())?,
            join: ResidualJoin::compile(backend.compiler())?,
            hidden_size,
            residual: residual?,
            normed: normed?,
            is_normed: false,
            is_deterministic,
            scratch: scratch.with_deterministic(is_deterministic),
            unnormed: unnormed?,
            projected: projected?,
            attended: attended?,
        })
    }

    pub fn bytes(layers: &[Layer], hidden_size: usize, rows: usize) -> usize {
        rows.saturating_mul(
            Self::widths(layers, hidden_size).iter().sum::<usize>() * size_of::<bf16>(),
        )
        .saturating_add(LinearScratch::bytes(rows, Self::scratch_width(layers, hidden_size)))
    }

    fn scratch_width(layers: &[Layer], hidden_size: usize) -> usize {
        let branches = layers.iter().flat_map(Layer::branches);
        branches.map(|branch| branch.output.scratch_features()).fold(hidden_size, usize::max)
    }

    fn widths(layers: &[Layer], hidden_size: usize) -> [usize; 5] {
        let projected =
            layers.iter().flat_map(Layer::branches).map(|branch| branch.input.output_features);
        let attended = layers.iter().map(|layer| layer.attention.output.input_features);
        [
            hidden_size,
            hidden_size,
            hidden_size,
            projected.fold(0, usize::max),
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

    /// The buffer of queries, keys and values, which is free once attention has run.
    pub fn spent_heads(&self) -> &DeviceBuffer<bf16> {
        &self.projected
    }

    /// The input of a branch that begins with `norm`, and that norm unless it has been applied.
    pub fn input<'a>(
        &self,
        norm: &'a NormWeight,
        rows: usize,
    ) -> Result<(DeviceBuffer<bf16>, Option<&'a NormWeight>)> {
        if self.is_normed {
            return Ok((first_rows(&self.normed, rows, self.hidden_size)?, None));
        }
        Ok((self.residual(rows)?, Some(norm)))
    }

    /// Comes before each write to the residual stream. If the write should also apply the `next`
    /// branch's norm, returns that norm and where its result goes.
    pub fn norm_ahead<'a>(
        &mut self,
        next: Option<Entrance<'a>>,
        rows: usize,
    ) -> Result<Option<(&'a NormWeight, DeviceBuffer<bf16>)>> {
        let next = next.filter(|next| self.is_deterministic || !next.projection.fuses_norm(rows));
        self.is_normed = next.is_some();
        Ok(next.map(|next| next.norm).zip(Some(first_rows(&self.normed, rows, self.hidden_size)?)))
    }

    /// Norms the residual stream and projects it.
    pub fn project<Out: LinearOutput>(
        &mut self,
        stream: &Stream,
        Entrance { norm, projection }: Entrance,
        rows: usize,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        let (values, norm) = self.input(norm, rows)?;
        let input = LinearInput::new(&values, &mut self.scratch).with_norm(norm);
        projection.execute(stream, input, output)
    }

    /// Runs the branch's norm and first projection.
    pub fn enter(
        &mut self,
        stream: &Stream,
        branch: &Branch,
        rows: usize,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut projected = first_rows(&self.projected, rows, branch.input.output_features)?;
        self.project(stream, branch.entrance(), rows, &mut projected)?;
        Ok(projected)
    }

    /// Runs the branch's last projection and adds it to the residual stream. `next` belongs to the
    /// branch that follows.
    pub fn leave(
        &mut self,
        stream: &Stream,
        branch: &Branch,
        values: &DeviceBuffer<bf16>,
        rows: usize,
        next: Option<Entrance>,
    ) -> Result<()> {
        let Some(norm) = &branch.output_norm else {
            let (mut residual, mut ahead) = (self.residual(rows)?, self.norm_ahead(next, rows)?);
            let normed = ahead.as_mut().map(|(norm, values)| NormedOutput { norm, values });
            let input = LinearInput::new(values, &mut self.scratch);
            return branch.output.execute_then_norm(stream, input, &mut residual, normed);
        };
        let mut output = self.unnormed(rows)?;
        branch.output.execute(stream, LinearInput::new(values, &mut self.scratch), &mut output)?;
        self.join(stream, BranchOutput::Single(&output), norm, rows, next)
    }

    /// Adds a branch to the residual stream through its norm.
    pub fn join(
        &mut self,
        stream: &Stream,
        branch: BranchOutput,
        norm: &OutputNorm,
        rows: usize,
        next: Option<Entrance>,
    ) -> Result<()> {
        let mut ahead = self.norm_ahead(next, rows)?;
        let mut operands = JoinOperands {
            branch,
            norm: &norm.weight,
            scale: norm.residual_scale,
            residual: &mut self.residual(rows)?,
            normed: ahead.as_mut().map(|(norm, values)| NormedOutput { norm, values }),
        };
        Ok(self.join.execute(stream, &mut operands)?)
    }

    /// Where the output of an MLP waits for that of the experts beside it.
    pub fn beside(&self, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.attended, rows, self.hidden_size)
    }

    /// Runs the last projection of such an MLP.
    pub fn set_aside(
        &mut self,
        stream: &Stream,
        mlp: &Branch,
        values: &DeviceBuffer<bf16>,
        rows: usize,
    ) -> Result<()> {
        let mut output = self.beside(rows)?;
        mlp.output.execute(stream, LinearInput::new(values, &mut self.scratch), &mut output)
    }

    /// Runs the final norm and the head on rows of the residual stream.
    pub fn logits(
        &mut self,
        stream: &Stream,
        weights: &Weights,
        values: &DeviceBuffer<bf16>,
        logits: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let input =
            LinearInput::new(values, &mut self.scratch).with_norm(Some(&weights.final_norm));
        weights.head.execute(stream, input, logits)
    }

    /// Runs the final norm alone on rows of the residual stream.
    pub fn hidden(
        &mut self,
        stream: &Stream,
        weights: &Weights,
        values: &DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut hidden = self.normed.view(..values.len())?;
        self.norm.execute(stream, values, &weights.final_norm, &mut hidden)?;
        Ok(hidden)
    }
}

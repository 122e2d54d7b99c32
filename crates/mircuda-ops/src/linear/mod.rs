mod epilogue;
pub(crate) mod finish;
pub(crate) mod kernels;
pub(crate) mod maps;
pub(crate) mod mxfp8;
pub(crate) mod plan;
pub(crate) mod rounding;
mod scratch;
pub(crate) mod vector;

pub(crate) use epilogue::gate;
pub use epilogue::{Epilogue, GatedActivation, LinearOutput};
use finish::{Ending, Finisher, Sequel};
use kernels::{StreamingKernel, TileKernels};
use maps::Buffers;
use mircuda::{Compiler, DeviceBuffer, Stream, bf16};
pub use mxfp8::{MxFp8Matmul, MxFp8Operands, MxFp8Spec};
use plan::{Device, Input, Plan, Problem, Sharing, Streaming};
use rounding::{RoundedRows, Rounder, Rounding};
pub use scratch::LinearScratch;
use vector::{VectorKernel, VectorWork};

use crate::check::{self, Operand};
use crate::{NormWeight, NormedOutput, Result, RmsNorm, Weight, WeightLayout, embedded};

/// The input of a [`Linear`], and the scratch for its way through.
#[derive(Debug)]
#[non_exhaustive]
pub struct LinearInput<'a> {
    /// `[rows, input_features]`.
    pub values: &'a DeviceBuffer<bf16>,
    /// An RMS norm. For a few rows, the product's own kernel applies it.
    pub norm: Option<&'a NormWeight>,
    /// With a norm, a column order or an FP8 scale, it must have room for `values`.
    pub scratch: &'a mut LinearScratch,
}

impl<'a> LinearInput<'a> {
    /// An input with no norm.
    pub fn new(values: &'a DeviceBuffer<bf16>, scratch: &'a mut LinearScratch) -> Self {
        Self { values, norm: None, scratch }
    }

    /// Sets [`norm`](Self::norm).
    #[must_use]
    pub fn with_norm(self, norm: Option<&'a NormWeight>) -> Self {
        Self { norm, ..self }
    }
}

/// A linear layer for any encoding and number of rows: `epilogue(input * transpose(weight) + bias)`.
///
/// Quantized weights are unpacked to BF16 inside the kernel, unless they take
/// [FP8 inputs](crate::WeightBuilder::set_input_scale), and sums are kept in `f32`. Operands whose rows do not
/// start at multiples of 16 bytes take a slower kernel.
#[derive(Clone, Debug)]
pub struct Linear {
    layout: WeightLayout,
    epilogue: Epilogue,
    device: Device,
    /// For one row, and for more.
    vectors: [VectorKernel; 2],
    streaming: StreamingKernel,
    tiles: TileKernels,
    norm: RmsNorm,
    /// Absent on the portable path.
    rounder: Option<Rounder>,
}

impl Linear {
    /// Loads the kernels for weights of `layout`.
    pub fn compile(compiler: &Compiler, layout: WeightLayout, epilogue: Epilogue) -> Result<Self> {
        epilogue.check(layout)?;
        check::require(layout.matrices() == 1, "the weight", layout, "one matrix")?;
        let (device, packing) = (Device::of(compiler.context()), layout.packing());
        let images = [&embedded::VECTOR, &embedded::VECTOR_QUANTIZED, &embedded::VECTOR_NESTED];
        let vector = |name| VectorKernel::load(compiler, name, images, packing);
        Ok(Self {
            layout,
            epilogue,
            device,
            vectors: [vector("vector")?, vector("vectors")?],
            streaming: StreamingKernel::load(compiler, packing)?,
            tiles: TileKernels::load(compiler, device, packing)?,
            norm: RmsNorm::compile(compiler)?,
            rounder: device.has_warpgroups.then(|| Rounder::load(compiler)).transpose()?,
        })
    }

    /// The layout of the weights that it takes.
    pub fn layout(&self) -> WeightLayout {
        self.layout
    }

    /// Whether a norm of that many rows of input is nearly free. If not, it is cheapest in
    /// [`execute_then_norm`](Self::execute_then_norm) of the layer before.
    pub fn fuses_norm(&self, rows: usize) -> bool {
        let is_streamed = |rows| {
            let problem = Problem { has_norm: true, ..Problem::new(rows, self.layout, true) };
            Plan::choose(self.device, problem).takes_norm()
        };
        (1..=Streaming::TEAM_ROWS as usize).contains(&rows) && is_streamed(rows as u32)
    }

    /// Whether it rounds that many rows of input to FP8 for `weight`, outside deterministic mode. A norm
    /// is then nearly free too.
    pub fn rounds_input(&self, weight: &Weight, rows: usize) -> bool {
        // A product that streams its few rows is bound by memory, and rounding would add a launch.
        !self.fuses_norm(rows) && Rounding::of(self.device, weight).is_some()
    }

    /// Whether its weight is so small that, with a few rows, its neighbours in the stream may run beside it.
    pub fn is_small(&self) -> bool {
        Sharing::is_small(self.layout.bytes() as u64)
    }

    /// Enqueues the layer, from `[rows, input_features]` to `[rows, output_features]`. Without
    /// scratch, a batch with few output features cannot fill the GPU, and inputs stay BF16.
    pub fn execute<Out: LinearOutput>(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        weight: &Weight,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        let expected = "given to `execute_with`, which has scratch";
        check::require(
            !weight.has_column_order(),
            "the weight",
            "in a column order of its own",
            expected,
        )?;
        let plan = Plan::choose(self.device, self.problem(input, weight, output)?);
        let buffers = Buffers::new(input, weight, output);
        as_barrier(stream, || self.launch(stream, plan, buffers, None, Ending::default()))
    }

    /// Enqueues the layer at full speed, with any norm before it, for any weight.
    pub fn execute_with<Out: LinearOutput>(
        &self,
        stream: &Stream,
        input: LinearInput,
        weight: &Weight,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        let turns = input.scratch.turns.clone();
        let launch = || self.prepare_and_launch(stream, input, weight, output, None);
        as_barrier(stream, || turns.take(stream, launch)).map(drop)
    }

    /// Like [`execute_with`](Self::execute_with), and then norms the output into a second one. For
    /// a decode batch, that takes no further launch.
    pub fn execute_then_norm(
        &self,
        stream: &Stream,
        input: LinearInput,
        weight: &Weight,
        output: &mut DeviceBuffer<bf16>,
        mut normed: NormedOutput,
    ) -> Result<()> {
        let row_width = self.epilogue.window(self.layout).row_width;
        let can_fuse =
            row_width == self.layout.output_features() && normed.values.is_aligned_to(16);
        let turns = input.scratch.turns.clone();
        let launch = || {
            let params = NormedOutput::params(Some(&mut normed), stream, output, row_width as u32)?;
            self.prepare_and_launch(
                stream,
                input,
                weight,
                output,
                can_fuse.then_some(Sequel::Norm(params)),
            )
        };
        if as_barrier(stream, || turns.take(stream, launch))? {
            return Ok(());
        }
        self.norm.execute(stream, output, normed.norm, normed.values)
    }

    /// Like [`execute_with`](Self::execute_with), before a layer that [rounds](Self::rounds_input) this one's output
    /// after `norm`, for the weight `next`. For a decode batch, this one's last launch then does that too.
    ///
    /// That layer must be the next to use the scratch, and nothing may change the output in between.
    pub fn execute_then_round(
        &self,
        stream: &Stream,
        LinearInput { values, norm: own_norm, scratch }: LinearInput,
        weight: &Weight,
        output: &mut DeviceBuffer<bf16>,
        (norm, next): (&NormWeight, &Weight),
    ) -> Result<()> {
        let widths = [self.epilogue.window(self.layout).row_width, next.layout().input_features()];
        let can_fuse = widths == [self.layout.output_features(); 2] && !scratch.is_deterministic;
        let rounding = Rounding::of(self.device, next).filter(|_| can_fuse);
        as_barrier(stream, || {
            scratch.turns.clone().take(stream, || {
                let describe = |it: Rounding| {
                    it.of_rows(stream, (output, Some(norm)), &mut scratch.room_for(output)?)
                };
                let params = rounding.map(describe).transpose()?;
                let input = LinearInput { values, norm: own_norm, scratch };
                if self.prepare_and_launch(
                    stream,
                    input,
                    weight,
                    output,
                    params.map(Sequel::Round),
                )? {
                    scratch.rounded = params
                        .zip(rounding)
                        .map(|(it, rounding)| RoundedRows::of(&it, rounding, output.len()));
                }
                Ok(())
            })
        })
    }

    /// Returns whether it also ran the sequel.
    fn prepare_and_launch<Out: LinearOutput>(
        &self,
        stream: &Stream,
        LinearInput { values, mut norm, scratch }: LinearInput,
        weight: &Weight,
        output: &mut DeviceBuffer<Out>,
        sequel: Option<Sequel>,
    ) -> Result<bool> {
        let already_rounded = scratch.rounded.take();
        let can_split = self.epilogue.is_regular(self.layout) && output.is_aligned_to(16);
        let (plain, is_deterministic) =
            (self.problem(values, weight, output)?, scratch.is_deterministic);
        let rounds = is_deterministic || self.rounds_input(weight, plain.rows as usize);
        let rounding = Rounding::of(self.device, weight).filter(|_| rounds && plain.is_aligned);
        let order = weight.column_order.as_ref();
        let problem = Problem {
            input: rounding.map_or(Input::Bf16, |rounding| rounding.input),
            partials_len: if can_split { scratch.partials.len() } else { 0 },
            has_norm: norm.is_some() && order.is_none(),
            is_normed: sequel.is_some(),
            is_deterministic,
            ..plain
        };
        let plan = Plan::choose(self.device, problem);

        let (mut input, mut rounded) = (values.view(..)?, Rounding::NONE);
        if order.is_some() || rounding.is_some() || (norm.is_some() && !plan.takes_norm()) {
            input = scratch.room_for(values)?;
            let norm = norm.take();
            match rounding.zip(self.rounder.as_ref()) {
                Some((rounding, rounder)) => {
                    let params = rounding.of_rows(stream, (values, norm), &mut input)?;
                    if already_rounded != Some(RoundedRows::of(&params, rounding, values.len())) {
                        // SAFETY: these parameters were just made.
                        unsafe { rounder.launch(stream, params, problem.rows) }?;
                    }
                    rounded = params.rounding;
                }
                None => self.norm.prepare_input(
                    stream,
                    values,
                    problem.columns,
                    norm,
                    order,
                    &mut input,
                )?,
            }
        }
        let sequel =
            sequel.filter(|_| Finisher::can_norm(plan, self.layout.outputs(), is_deterministic));
        let partials = Some(&mut scratch.partials);
        let buffers =
            Buffers { rounding: rounded, partials, ..Buffers::new(&input, weight, output) };
        self.launch(stream, plan, buffers, norm, Ending { sequel, is_deterministic })?;
        Ok(sequel.is_some())
    }

    /// Checks the operands.
    fn problem<Out: LinearOutput>(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &Weight,
        output: &DeviceBuffer<Out>,
    ) -> Result<Problem> {
        let (layout, source) = (self.layout, Operand("input", input));
        check::require(weight.layout() == layout, "the weight", weight.layout(), layout)?;
        let rows = source.rows(layout.columns())?;
        Operand("output", output)
            .has_shape(rows, self.epilogue.window(layout).row_width as u32)?
            .is_apart_from(&source)?
            .is_apart_from(&Operand("weight", &weight.values))?;
        let is_aligned = layout.columns().is_multiple_of(8)
            && input.is_aligned_to(16)
            && weight.values.is_aligned_to(16);
        let is_regular =
            self.epilogue.is_regular(layout) && output.is_aligned_to(16) && !Out::IS_F32;
        Ok(Problem { is_regular, ..Problem::new(rows, layout, is_aligned) })
    }

    /// `plan` must have been chosen for these buffers.
    fn launch<Out: LinearOutput>(
        &self,
        stream: &Stream,
        plan: Plan,
        buffers: Buffers<Out>,
        norm: Option<&NormWeight>,
        ending: Ending,
    ) -> Result<()> {
        let Buffers { input, weight, output, .. } = buffers;
        let mut output = output.view(self.epilogue.window(self.layout).first_column..)?;
        let rows = (input.len() / self.layout.input_features()) as u32;
        let product = weight.product(stream, self.epilogue, input, &mut output, rows)?;
        let norm = NormWeight::params(norm, stream, self.layout.columns())?;
        let is_input_early = stream.is_settled(input);
        // SAFETY: `problem` checked these buffers against the layout, and the plan was chosen for
        // them. The norms were checked when their parameters were made.
        unsafe {
            match plan {
                Plan::Vector(plan) => {
                    let work = VectorWork { is_input_early, ..VectorWork::new(product, norm) };
                    self.vectors[usize::from(rows > 1)].launch(stream, plan, work)
                }
                Plan::Streaming(plan) => {
                    self.streaming.launch(stream, plan, (product, norm), is_input_early)
                }
                Plan::Tiles(plan) => self.tiles.launch(
                    stream,
                    plan,
                    product,
                    Buffers { output: &output, ..buffers },
                    ending,
                ),
            }
        }
    }
}

/// `product` takes all its addresses and launches a product kernel.
fn as_barrier<T>(stream: &Stream, product: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: each product kernel waits for the one before it, and only then releases the next.
    unsafe { stream.barrier(product) }
}

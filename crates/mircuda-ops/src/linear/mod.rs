mod epilogue;
pub(crate) mod kernels;
pub(crate) mod maps;
pub(crate) mod mxfp8;
pub(crate) mod plan;

pub use epilogue::{Epilogue, GatedActivation, LinearOutput};
use kernels::{StreamingKernel, StreamingWork, TileKernels};
use maps::Buffers;
use mircuda::{Compiler, DeviceBuffer, Stream, bf16};
pub use mxfp8::{MxFp8Matmul, MxFp8Operands, MxFp8Spec};
use plan::{Device, Plan, Problem};

use crate::check::{self, Operand};
use crate::{NormWeight, Result, RmsNorm, Weight, WeightLayout, images};

/// An input that is normed, or put in a weight's column order, on its way into a [`Linear`].
#[derive(Debug)]
pub struct LinearInput<'a> {
    /// `[rows, input_features]`.
    pub values: &'a DeviceBuffer<bf16>,
    /// An RMS norm. For a few rows, the product's own kernel applies it.
    pub norm: Option<&'a NormWeight>,
    /// Receives the input when that takes a launch of its own. With a norm or a column order, it
    /// must be at least as long as `values`.
    pub scratch: &'a mut DeviceBuffer<bf16>,
}

/// A linear layer for any encoding and number of rows: `epilogue(input * transpose(weight) + bias)`.
///
/// Quantized weights are unpacked to BF16 inside the kernel, and sums are kept in `f32`. Operands
/// whose rows do not start at multiples of 16 bytes take a slower kernel.
#[derive(Clone, Debug)]
pub struct Linear {
    layout: WeightLayout,
    epilogue: Epilogue,
    device: Device,
    streaming: StreamingKernel,
    tiles: TileKernels,
    norm: RmsNorm,
}

impl Linear {
    /// Loads the kernels for weights of `layout`.
    pub fn compile(compiler: &Compiler, layout: WeightLayout, epilogue: Epilogue) -> Result<Self> {
        epilogue.check(layout)?;
        check::require(layout.matrices() == 1, "the weight", layout, "one matrix")?;
        let (device, packing) = (Device::of(compiler.context()), layout.packing());
        let images = [&images::STREAMING, &images::STREAMING_QUANTIZED];
        Ok(Self {
            layout,
            epilogue,
            device,
            streaming: StreamingKernel::load(compiler, "streaming", images, packing)?,
            tiles: TileKernels::load(compiler, device, packing)?,
            norm: RmsNorm::compile(compiler)?,
        })
    }

    /// The layout of the weights that it takes.
    pub fn layout(&self) -> WeightLayout {
        self.layout
    }

    /// Enqueues the layer, from `[rows, input_features]` to `[rows, output_features]`.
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
        self.launch(stream, input, None, weight, output)
    }

    /// Enqueues the layer with a norm before it, or for a weight that has a column order.
    pub fn execute_with<Out: LinearOutput>(
        &self,
        stream: &Stream,
        LinearInput { values, norm, scratch }: LinearInput,
        weight: &Weight,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        let order = weight.column_order.as_ref();
        if norm.is_none() && order.is_none() {
            return self.launch(stream, values, None, weight, output);
        }
        let (needed, available) = (values.len(), scratch.len());
        check::require(
            available >= needed,
            "the length of `scratch`",
            available,
            format_args!("at least {needed}"),
        )?;
        if let ((_, Plan::Streaming(_)), None) = (self.plan(values, weight, output)?, order) {
            return self.launch(stream, values, norm, weight, output);
        }
        let mut prepared = scratch.view(..needed)?;
        self.norm.prepare_input(
            stream,
            values,
            self.layout.columns(),
            norm,
            order,
            &mut prepared,
        )?;
        self.launch(stream, &prepared, None, weight, output)
    }

    /// Checks the operands, and returns their number of rows and their kernel.
    fn plan<Out: LinearOutput>(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &Weight,
        output: &DeviceBuffer<Out>,
    ) -> Result<(u32, Plan)> {
        let (layout, source) = (self.layout, Operand("input", input));
        check::require(weight.layout() == layout, "the weight", weight.layout(), layout)?;
        let rows = source.rows(layout.columns())?;
        Operand("output", output)
            .has_shape(rows, self.epilogue.window(layout).row_width as u32)?
            .is_apart_from(&source)?
            .is_apart_from(&Operand("weight", &weight.values))?;
        let problem = Problem {
            rows,
            features: layout.rows(),
            columns: layout.columns(),
            packing: layout.packing(),
            is_aligned: layout.columns().is_multiple_of(8)
                && input.is_aligned_to(16)
                && weight.values.is_aligned_to(16),
            can_stage: self.epilogue.can_stage(layout) && output.is_aligned_to(16) && !Out::IS_F32,
        };
        Ok((rows, Plan::choose(self.device, problem)))
    }

    fn launch<Out: LinearOutput>(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        norm: Option<&NormWeight>,
        weight: &Weight,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        let (rows, plan) = self.plan(input, weight, output)?;
        let mut output = output.view(self.epilogue.window(self.layout).first_column..)?;
        let product = weight.product(stream, self.epilogue, input, &mut output, rows)?;
        let work =
            StreamingWork::new(product, NormWeight::params(norm, stream, self.layout.columns())?);
        // SAFETY: `plan` checked these buffers against the layout and chose the kernel for them,
        // and `NormWeight::params` checked the norm.
        unsafe {
            match plan {
                Plan::Streaming(plan) => self.streaming.launch(stream, plan, work),
                Plan::Tiles(plan) => self.tiles.launch(
                    stream,
                    plan,
                    product,
                    Buffers { input, weight, output: &output },
                ),
            }
        }
    }
}

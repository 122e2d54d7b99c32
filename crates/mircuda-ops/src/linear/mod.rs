mod epilogue;
mod kernels;
mod plan;

pub use epilogue::{Epilogue, GatedActivation, LinearOutput};
use kernels::{Buffers, Kernels};
use mircuda::{Compiler, DeviceBuffer, Stream, bf16};
use plan::{Device, Plan, Problem};

use crate::check::{self, Operand};
use crate::{NormWeight, Result, RmsNorm, Weight, WeightLayout, params};

/// An input that passes through an RMS norm on its way into a [`Linear`].
#[derive(Debug)]
pub struct NormedInput<'a> {
    /// `[rows, input_features]`.
    pub values: &'a DeviceBuffer<bf16>,
    /// The norm.
    pub norm: &'a NormWeight,
    /// At least as long as `values`. For a few rows the product's own kernel applies the norm; for
    /// more, a launch before it writes here.
    pub scratch: &'a mut DeviceBuffer<bf16>,
}

/// A linear layer for any number of rows: `epilogue(input * transpose(weight) + bias)`.
///
/// Sums are kept in `f32`. Operands whose rows do not start at multiples of 16 bytes take a slower
/// kernel.
#[derive(Clone, Debug)]
pub struct Linear {
    layout: WeightLayout,
    epilogue: Epilogue,
    device: Device,
    kernels: Kernels,
    norm: RmsNorm,
}

impl Linear {
    /// Loads the kernels for weights of `layout`.
    pub fn compile(compiler: &Compiler, layout: WeightLayout, epilogue: Epilogue) -> Result<Self> {
        epilogue.check(layout)?;
        let device = Device::of(compiler.context());
        let kernels = Kernels::load(compiler, device)?;
        Ok(Self { layout, epilogue, device, kernels, norm: RmsNorm::compile(compiler)? })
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
        self.launch(stream, input, None, weight, output)
    }

    /// Enqueues the layer on a normed input.
    pub fn execute_normed<Out: LinearOutput>(
        &self,
        stream: &Stream,
        NormedInput { values, norm, scratch }: NormedInput,
        weight: &Weight,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        let (needed, available) = (values.len(), scratch.len());
        let expected = format_args!("at least {needed}");
        check::require(available >= needed, "the length of `scratch`", available, expected)?;
        norm.check_features(self.layout.columns())?;
        if let (_, Plan::Streaming(_)) = self.plan(values, weight, output)? {
            return self.launch(stream, values, Some(norm), weight, output);
        }
        let mut normed = scratch.view(..needed)?;
        self.norm.execute(stream, values, norm, &mut normed)?;
        self.launch(stream, &normed, None, weight, output)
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
            .has_shape(rows, layout.outputs())?
            .is_apart_from(&source)?
            .is_apart_from(&Operand("weight", weight.values()))?;
        let problem = Problem {
            rows,
            features: layout.rows(),
            columns: layout.columns(),
            is_aligned: layout.columns().is_multiple_of(8)
                && input.is_aligned_to(16)
                && weight.values().is_aligned_to(16),
            can_stage: layout.outputs().is_multiple_of(8)
                && output.is_aligned_to(16)
                && !Out::IS_F32
                && !self.epilogue.has_softcap(),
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
        let bias = params::optional(stream, weight.bias())?;
        let product = params::Product {
            input: stream.pointer(input)?,
            weight: stream.pointer(weight.values())?.cast(),
            features: self.layout.rows(),
            columns: self.layout.columns(),
            epilogue: self.epilogue.params(stream.pointer_mut(output)?, bias, rows, self.layout),
        };
        let norm = NormWeight::params(norm, stream, product.columns)?;
        // SAFETY: `plan` checked these buffers against the layout and chose the kernel for them,
        // and `NormWeight::params` checked the norm.
        unsafe {
            self.kernels.launch(stream, plan, product, norm, Buffers { input, weight, output })
        }
    }
}

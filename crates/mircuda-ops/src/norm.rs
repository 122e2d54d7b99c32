use std::ptr;

use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{Result, images, params};

cuda_export!(NormKernel = "rms_norm"(params: params::NormParams));

/// The learned part of an RMS norm: `x / sqrt(mean(x * x) + epsilon) * (offset + weight)`.
#[derive(Debug)]
pub struct NormWeight {
    values: DeviceBuffer<bf16>,
    features: u32,
    epsilon: f32,
    offset: f32,
}

impl NormWeight {
    pub(crate) const NONE: params::Norm =
        params::Norm { weight: ptr::null(), offset: 0.0, epsilon: 0.0 };

    /// Takes one weight for each feature. The offset is 0.
    pub fn new(values: DeviceBuffer<bf16>, epsilon: f32) -> Result<Self> {
        let features = check::count("the length of a norm's weight", values.len())?;
        let is_valid = epsilon.is_finite() && epsilon >= 0.0;
        check::require(is_valid, "epsilon", epsilon, "finite and at least 0")?;
        Operand("norm weight", &values).is_aligned()?;
        Ok(Self { values, features, epsilon, offset: 0.0 })
    }

    /// Adds `offset` to each weight, in `f32`.
    #[must_use]
    pub fn with_offset(self, offset: f32) -> Self {
        Self { offset, ..self }
    }

    /// The parameters of a norm over `features`, or of none.
    pub(crate) fn params(
        norm: Option<&Self>,
        stream: &Stream,
        features: u32,
    ) -> Result<params::Norm> {
        let Some(norm) = norm else { return Ok(Self::NONE) };
        Operand("norm weight", &norm.values).has_shape(1, features)?;
        let weight = stream.pointer(&norm.values)?;
        Ok(params::Norm { weight, offset: norm.offset, epsilon: norm.epsilon })
    }
}

/// A second output of an operation: the rows of its first, normed for the layer that follows.
#[derive(Debug)]
pub struct NormedOutput<'a> {
    /// The norm.
    pub norm: &'a NormWeight,
    /// As long as the first output.
    pub values: &'a mut DeviceBuffer<bf16>,
}

impl NormedOutput<'_> {
    pub(crate) const NONE: params::NormedOutput =
        params::NormedOutput { output: ptr::null_mut(), norm: NormWeight::NONE };

    /// Checks it against a first output whose rows have `features`.
    pub(crate) fn params(
        &mut self,
        stream: &Stream,
        first: &DeviceBuffer<bf16>,
        features: u32,
    ) -> Result<params::NormedOutput> {
        let first = Operand("output", first);
        Operand("normed", self.values)
            .has_shape(first.rows(features)?, features)?
            .is_apart_from(&first)?;
        let norm = NormWeight::params(Some(self.norm), stream, features)?;
        Ok(params::NormedOutput { output: stream.pointer_mut(self.values)?, norm })
    }
}

/// Normalizes rows. [`Linear`](crate::Linear) can do this to its input without another launch.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    kernel: TypedKernel<NormKernel>,
}

impl RmsNorm {
    /// Loads the kernel, which serves every width.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: images::load_dependent(compiler, &images::NORM, "rms_norm")? })
    }

    /// Enqueues `output = norm(input)`.
    pub fn execute(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        weight: &NormWeight,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.prepare_input(stream, input, weight.features, Some(weight), None, output)
    }

    /// Enqueues `output = (output + norm(input)) * scale`.
    pub fn accumulate(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        weight: &NormWeight,
        scale: f32,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (rows, params) = Self::params(stream, input, weight.features, Some(weight), output)?;
        // SAFETY: the parameters were just built.
        unsafe { self.launch(stream, rows, params::NormParams { accumulate: 1, scale, ..params }) }
    }

    /// Enqueues `output = norm(input)` with its features in a weight's column `order`.
    pub(crate) fn prepare_input(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        features: u32,
        norm: Option<&NormWeight>,
        order: Option<&DeviceBuffer<u32>>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (rows, params) = Self::params(stream, input, features, norm, output)?;
        let order = params::optional(stream, order)?;
        // SAFETY: the parameters were just built, and a weight's order is a permutation of its
        // input features.
        unsafe { self.launch(stream, rows, params::NormParams { order, ..params }) }
    }

    /// Checks the operands, and returns their number of rows.
    fn params(
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        features: u32,
        norm: Option<&NormWeight>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<(u32, params::NormParams)> {
        let source = Operand("input", input);
        let rows = source.rows(features)?;
        Operand("output", output).has_shape(rows, features)?.is_apart_from(&source)?;
        let params = params::NormParams {
            input: stream.pointer(input)?,
            output: stream.pointer_mut(output)?,
            order: ptr::null(),
            norm: NormWeight::params(norm, stream, features)?,
            features,
            accumulate: 0,
            scale: 1.0,
        };
        Ok((rows, params))
    }

    /// # Safety
    ///
    /// `rows` and `params` must come from [`Self::params`]. Any order must list `features` features.
    unsafe fn launch(&self, stream: &Stream, rows: u32, params: params::NormParams) -> Result<()> {
        // SAFETY: block r touches row r of the input and output, which have `rows` rows.
        Ok(unsafe { self.kernel.launch(stream, images::blocks(rows, 256, 0), (params,)) }?)
    }
}

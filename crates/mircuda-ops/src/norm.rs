use std::ptr;

use mircuda::{Compiler, DeviceBuffer, LaunchConfig, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{Result, embedded, params};

cuda_export!(NormKernel = "rms_norm"(params: params::NormParams));
cuda_export!(PartsKernel = "norm_parts"(params: params::NormPartsParams));

/// The most of a block of `kernels/rows/norm.cuh`.
pub(crate) const MAX_NORM_THREADS: u32 = 512;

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

    pub(crate) fn features(&self) -> u32 {
        self.features
    }

    /// The parameters of a norm over `features`, or of none.
    pub(crate) fn params(
        norm: Option<&Self>,
        stream: &Stream,
        features: u32,
    ) -> Result<params::Norm> {
        let Some(norm) = norm else { return Ok(Self::NONE) };
        Operand("norm weight", &norm.values).has_shape(1, features)?;
        let weight = stream.early_pointer(&norm.values)?;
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

    /// Checks it, if there is one, against a first output whose rows have `features`.
    pub(crate) fn params(
        normed: Option<&mut Self>,
        stream: &Stream,
        first: &DeviceBuffer<bf16>,
        features: u32,
    ) -> Result<params::NormedOutput> {
        let Some(Self { norm, values }) = normed else { return Ok(Self::NONE) };
        let first = Operand("output", first);
        Operand("normed", values)
            .has_shape(first.rows(features)?, features)?
            .is_apart_from(&first)?;
        let norm = NormWeight::params(Some(norm), stream, features)?;
        Ok(params::NormedOutput { output: stream.pointer_mut(values)?, norm })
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
        Ok(Self { kernel: embedded::load_dependent(compiler, &embedded::NORM, "rms_norm")? })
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

    /// Enqueues the same into part number `part` of each row of `output`. Without a weight it copies.
    pub fn execute_into_part(
        &self,
        stream: &Stream,
        (input, features): (&DeviceBuffer<bf16>, usize),
        weight: Option<&NormWeight>,
        (output, part): (&mut DeviceBuffer<bf16>, usize),
    ) -> Result<()> {
        let features = check::count("the width of a row", features)?;
        let rows = Operand("input", input).rows(features)?;
        let stride = Operand("output", output).rows(rows)?;
        let end = part.saturating_add(1).saturating_mul(features as usize);
        check::at_most("the end of the part", end, stride as usize)?;
        let output = &mut output.view(end - features as usize..)?;
        self.launch(stream, (input, features), weight, None, (output, stride))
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
        Operand("output", output).has_shape(Operand("input", input).rows(features)?, features)?;
        self.launch(stream, (input, features), norm, order, (output, features))
    }

    /// The output has a row of `features` at each multiple of its stride, for each row of the input.
    fn launch(
        &self,
        stream: &Stream,
        (input, features): (&DeviceBuffer<bf16>, u32),
        norm: Option<&NormWeight>,
        order: Option<&DeviceBuffer<u32>>,
        (output, output_stride): (&mut DeviceBuffer<bf16>, u32),
    ) -> Result<()> {
        let source = Operand("input", input);
        let rows = source.rows(features)?;
        Operand("output", output).is_apart_from(&source)?;
        let params = params::NormParams {
            input: stream.pointer(input)?,
            output: stream.pointer_mut(output)?,
            order: params::optional(stream, order)?,
            norm: NormWeight::params(norm, stream, features)?,
            features,
            output_stride,
        };
        // SAFETY: block r touches row r of the input and output, which have `rows` rows. A weight's
        // order is a permutation of its input features.
        Ok(unsafe { self.kernel.launch(stream, row_blocks(rows, features), (params,)) }?)
    }
}

/// Normalizes two neighbouring parts of each row in place.
#[derive(Clone, Debug)]
pub(crate) struct PartNorms(TypedKernel<PartsKernel>);

impl PartNorms {
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self(embedded::load_dependent(compiler, &embedded::NORM, "norm_parts")?))
    }

    /// # Safety
    ///
    /// `params` must describe so many `rows`, borrowed mutably, which hold each part that has a norm.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        params: params::NormPartsParams,
        rows: u32,
    ) -> Result<()> {
        let config = LaunchConfig { grid: (rows, 2, 1), ..row_blocks(rows, params.features[0]) };
        // SAFETY: a block touches one part of one row, and only if that has a norm.
        Ok(unsafe { self.0.launch(stream, config, (params,)) }?)
    }
}

/// A launch of a kernel that uses `kernels/rows/norm.cuh`: if it can be, a thread for 8 features.
pub(crate) fn row_blocks(rows: u32, features: u32) -> LaunchConfig {
    embedded::blocks(rows, features.div_ceil(8).next_multiple_of(32).min(MAX_NORM_THREADS), 0)
}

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

    pub(crate) fn check_features(&self, features: u32) -> Result<()> {
        Operand("norm weight", &self.values).has_shape(1, features).map(drop)
    }

    /// The parameters of a norm over `features`, or of none.
    pub(crate) fn params(
        norm: Option<&Self>,
        stream: &Stream,
        features: u32,
    ) -> Result<params::Norm> {
        let Some(norm) = norm else {
            return Ok(params::Norm { weight: ptr::null(), offset: 0.0, epsilon: 0.0 });
        };
        norm.check_features(features)?;
        let weight = stream.pointer(&norm.values)?;
        Ok(params::Norm { weight, offset: norm.offset, epsilon: norm.epsilon })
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
        Ok(Self { kernel: images::load_dependent(compiler, &images::ROWS, "rms_norm")? })
    }

    /// Enqueues `output = norm(input)`.
    pub fn execute(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        weight: &NormWeight,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.launch(stream, input, weight, output, false)
    }

    /// Enqueues `output += norm(input)`.
    pub fn accumulate(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        weight: &NormWeight,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.launch(stream, input, weight, output, true)
    }

    fn launch(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        weight: &NormWeight,
        output: &mut DeviceBuffer<bf16>,
        accumulate: bool,
    ) -> Result<()> {
        let (source, features) = (Operand("input", input), weight.features);
        let rows = source.rows(features)?;
        Operand("output", output).has_shape(rows, features)?.is_apart_from(&source)?;
        let params = params::NormParams {
            input: stream.pointer(input)?,
            output: stream.pointer_mut(output)?,
            norm: NormWeight::params(Some(weight), stream, features)?,
            features,
            accumulate: accumulate.into(),
        };
        // SAFETY: block r touches row r of the input and output, which have `rows` rows.
        Ok(unsafe { self.kernel.launch(stream, images::blocks(rows, 256, 0), (params,)) }?)
    }
}

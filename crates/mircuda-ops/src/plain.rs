use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};
use mircuda_types::Gelu;

use crate::check::{self, Operand};
use crate::{PatchGrid, Result, embedded, params};

cuda_export!(LayerNormKernel = "layer_norm"(params: params::LayerNormParams));
cuda_export!(GeluKernel = "gelu_rows"(params: params::GeluParams));

/// `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias`.
#[derive(Debug)]
pub struct LayerNormWeight {
    /// One for each feature.
    pub weight: DeviceBuffer<f32>,
    /// One for each feature.
    pub bias: DeviceBuffer<f32>,
    /// Added to the variance.
    pub epsilon: f32,
}

/// What the classic layers of a vision tower have between their products.
#[derive(Clone, Debug)]
pub struct PlainRows {
    norm: TypedKernel<LayerNormKernel>,
    gelu: TypedKernel<GeluKernel>,
}

impl PlainRows {
    /// Loads the kernels, which serve every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self {
            norm: embedded::load_dependent(compiler, &embedded::VISION, "layer_norm")?,
            gelu: embedded::load_dependent(compiler, &embedded::VISION, "gelu_rows")?,
        })
    }

    /// Enqueues the norm of each patch. Those of a square with sides of `size` leave together.
    pub fn norm(
        &self,
        stream: &Stream,
        (grid, size): (PatchGrid, usize),
        input: &DeviceBuffer<bf16>,
        LayerNormWeight { weight, bias, epsilon }: &LayerNormWeight,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (source, size, patches) = (Operand("input", input), grid.square(size)?, grid.patches());
        let features = source.rows(patches)?;
        Operand("weight", weight).has_shape(1, features)?;
        Operand("bias", bias).has_shape(1, features)?;
        Operand("output", output).has_shape(patches, features)?.is_apart_from(&source)?;
        let params = params::LayerNormParams {
            input: stream.pointer(input)?,
            weight: stream.pointer(weight)?,
            bias: stream.pointer(bias)?,
            output: stream.pointer_mut(output)?,
            columns: grid.columns,
            size,
            features,
            epsilon: *epsilon,
        };
        // SAFETY: block p reads row p. Whole squares fill the grid, so it writes a row of its own.
        Ok(unsafe { self.norm.launch(stream, embedded::blocks(patches, 256, 0), (params,)) }?)
    }

    /// Enqueues GELU, in place, on rows of so many `features`.
    pub fn gelu(
        &self,
        stream: &Stream,
        form: Gelu,
        features: usize,
        values: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let features = check::count("the width of a row", features)?;
        let rows = Operand("values", values).rows(features)?;
        let is_exact = (form == Gelu::Exact).into();
        let params = params::GeluParams { values: stream.pointer_mut(values)?, features, is_exact };
        // SAFETY: block r touches row r.
        Ok(unsafe { self.gelu.launch(stream, embedded::blocks(rows, 256, 0), (params,)) }?)
    }
}

use std::sync::Arc;

use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{Encoding, QuantizedRows, Weight, WeightLayout};

use super::Bf16Linear;
use crate::{CudaBackend, CudaTensor, Error, Result, TensorType};

const GROUP: usize = 16;

/// The checked shape of an NVFP4 matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NvFp4Config(WeightLayout);

impl NvFp4Config {
    /// `input_features` is a multiple of 16.
    pub fn new(input_features: usize, output_features: usize) -> Result<Self> {
        if !input_features.is_multiple_of(GROUP) {
            let (name, value) = ("the number of input features", input_features.to_string());
            return Err(libmir_runtime::Error::InvalidSetting {
                name,
                value,
                expected: "a multiple of 16",
            }
            .into());
        }
        Ok(Self(
            WeightLayout::new(output_features, input_features)?.with_encoding(Encoding::NvFp4)?,
        ))
    }
}

/// An NVFP4 matrix as ModelOpt stores it. A value is its code times both scales.
#[derive(Clone, Copy, Debug)]
pub struct NvFp4Tensors<'a> {
    /// `U8` `[output_features, input_features / 2]`: two E2M1 codes a byte, the low one first.
    pub weight: &'a CudaTensor,
    /// `U8` `[output_features, input_features / 16]`: E4M3.
    pub scales: &'a CudaTensor,
    /// One float, of shape `[]` or `[1]`. compressed-tensors stores its reciprocal.
    pub global_scale: &'a CudaTensor,
}

/// A linear layer with its own repacked NVFP4 weight. Clones share the weight.
#[derive(Clone, Debug)]
pub struct NvFp4Bf16Linear {
    linear: Bf16Linear,
    weight: Arc<Weight>,
}

impl NvFp4Bf16Linear {
    /// Enqueues the product.
    pub fn execute(
        &self,
        input: &DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.linear.execute_weight(input, &self.weight, output)
    }
}

impl CudaBackend {
    /// Repacks `tensors`, which may be dropped afterwards, for products of up to `tokens` rows.
    pub fn prepare_nvfp4_bf16_linear(
        &self,
        tokens: usize,
        config: NvFp4Config,
        tensors: NvFp4Tensors<'_>,
    ) -> Result<NvFp4Bf16Linear> {
        let linear = Bf16Linear::new(self, tokens, config.0)?;
        let (features, columns) = (config.0.output_features(), config.0.input_features());
        let codes = tensors.weight.read(self, TensorType::U8, &[features, columns / 2])?;
        let scale_codes =
            tensors.scales.read(self, TensorType::U8, &[features, columns / GROUP])?;
        let row_scales = tensors.global_scale.read_floats(self, &[])?.repeat(features);

        let (mut builder, mut rows) = (self.weight_builder(config.0)?, QuantizedRows::default());
        (rows.codes, rows.scale_codes, rows.row_scales) = (&codes, &scale_codes, &row_scales);
        builder
            .write_quantized(0, &rows)
            .map_err(|error| Error::from(error).in_tensor(tensors.scales.name()))?;
        Ok(NvFp4Bf16Linear { linear, weight: Arc::new(builder.finish()?) })
    }
}

use std::sync::Arc;

use libmir_models::Checkpoint;
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{AffineOffset, Encoding, QuantizedRows, Weight, WeightLayout};

use super::{Bf16Linear, require_some};
use crate::{CudaBackend, CudaTensor, Error, Result, TensorType};

/// The shape and format of one affine matrix, whose values are `code * scale + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AffineQuantizedConfig(WeightLayout);

impl AffineQuantizedConfig {
    /// Codes of 2 to 6, or 8, bits. A group is a power of two from 32 up, or a whole row.
    pub fn new(
        input_features: usize,
        output_features: usize,
        group_size: usize,
        bits: usize,
    ) -> Result<Self> {
        let encoding = Encoding::Affine { bits, group_size, offset: AffineOffset::Bias };
        Ok(Self(WeightLayout::new(output_features, input_features)?.with_encoding(encoding)?))
    }

    /// The width of a row of input.
    pub fn input_features(&self) -> usize {
        self.0.input_features()
    }

    /// The width of a row of output.
    pub fn output_features(&self) -> usize {
        self.0.output_features()
    }

    /// The columns that share a scale and a bias.
    pub fn group_size(&self) -> usize {
        self.0.encoding().group_size().unwrap_or(self.input_features())
    }

    /// The width of a code.
    pub fn bits(&self) -> usize {
        self.0.encoding().bits()
    }
}

/// Affine matrices as MLX stores them. A stack of several has a leading axis on each tensor.
#[derive(Clone, Copy, Debug)]
pub struct AffineQuantizedTensors<'a> {
    /// `U32` `[output_features, input_features * bits / 32]`: a little-endian bit stream a row.
    pub weight: &'a CudaTensor,
    /// Floats, `[output_features, input_features / group_size]`.
    pub scales: &'a CudaTensor,
    /// Floats of the same shape.
    pub biases: &'a CudaTensor,
}

/// One affine matrix or a stack of them, repacked for the kernels. Clones share it.
#[derive(Clone, Debug)]
pub struct AffineQuantizedWeight {
    name: String,
    config: AffineQuantizedConfig,
    matrices: Arc<[Weight]>,
}

impl AffineQuantizedWeight {
    /// Repacks `tensors`, which may be dropped afterwards. The bits and the group size follow from
    /// their shapes and `input_features`.
    pub fn new(
        backend: &CudaBackend,
        tensors: AffineQuantizedTensors,
        input_features: usize,
    ) -> Result<Self> {
        let AffineQuantizedTensors { weight, scales, biases } = tensors;
        let (config, rows_shape) = config_of(tensors, input_features)?;
        let groups = input_features / config.group_size();
        let shape = [rows_shape, &[groups]].concat();
        let codes: Vec<u32> = weight.read(backend, TensorType::U32, weight.shape())?;
        let (scales, biases) =
            (scales.read_floats(backend, &shape)?, biases.read_floats(backend, &shape)?);

        let (matrix_groups, matrix_words) = (
            config.output_features() * groups,
            config.output_features() * input_features * config.bits() / 32,
        );
        let lists = codes
            .chunks(matrix_words)
            .zip(scales.chunks(matrix_groups))
            .zip(biases.chunks(matrix_groups));
        let matrices = lists.map(|((codes, scales), biases)| {
            let (mut builder, mut rows) =
                (backend.weight_builder(config.0)?, QuantizedRows::default());
            (rows.codes, rows.scales, rows.offsets) = (codes, scales, biases);
            builder.write_quantized(0, &rows)?;
            Ok(builder.finish()?)
        });
        Ok(Self { name: weight.name().into(), config, matrices: matrices.collect::<Result<_>>()? })
    }

    /// Loads a checkpoint's matrix that has scales and biases. [`CudaBackend::load_weight`] loads
    /// any other.
    pub fn from_checkpoint(
        backend: &CudaBackend,
        checkpoint: &Checkpoint,
        name: &str,
    ) -> Result<Self> {
        let layout = crate::weight::layout(&checkpoint.tensor(name)?)?;
        if !matches!(layout.encoding(), Encoding::Affine { offset: AffineOffset::Bias, .. }) {
            let expected = "affine, with biases".into();
            return Err(Error::Tensor { name: name.into(), expected, actual: layout.to_string() });
        }
        let matrices = Arc::new([backend.load_weight(checkpoint, name)?]);
        Ok(Self { name: name.into(), config: AffineQuantizedConfig(layout), matrices })
    }

    /// The bits and group size with which it holds `matrices` matrices of that size.
    pub fn infer_config(
        &self,
        matrices: usize,
        input: usize,
        output: usize,
    ) -> Result<AffineQuantizedConfig> {
        let actual =
            [self.matrices.len(), self.config.output_features(), self.config.input_features()];
        let expected = [matrices, output, input];
        if actual != expected {
            let (expected, actual) = (format!("{expected:?}"), format!("{actual:?}"));
            return Err(Error::Tensor { name: self.name.clone(), expected, actual });
        }
        Ok(self.config)
    }

    /// Its matrices, for the general operations.
    pub fn matrices(&self) -> &[Weight] {
        &self.matrices
    }
}

/// Returns the configuration, and the weight's shape without its last side.
fn config_of<'a>(
    tensors: AffineQuantizedTensors<'a>,
    columns: usize,
) -> Result<(AffineQuantizedConfig, &'a [usize])> {
    let AffineQuantizedTensors { weight, scales, .. } = tensors;
    let (rows, words, rows_shape) = match *weight.shape() {
        [rows, words] | [_, rows, words]
            if columns > 0
                && !weight.shape().contains(&0)
                && (words * 32).is_multiple_of(columns) =>
        {
            (rows, words, &weight.shape()[..weight.shape().len() - 1])
        }
        _ => return Err(weight.mismatch(format!("U32 rows that pack {columns} codes each"))),
    };
    let Some(&groups) = scales.shape().last().filter(|&&groups| columns.is_multiple_of(groups))
    else {
        return Err(scales.mismatch(format!("rows of scales that divide {columns} columns")));
    };
    let config = AffineQuantizedConfig::new(columns, rows, columns / groups, words * 32 / columns);
    Ok((config.map_err(|error| error.in_tensor(weight.name()))?, rows_shape))
}

/// Multiplies rows by one matrix of an [`AffineQuantizedWeight`].
#[derive(Clone, Debug)]
pub struct AffineQuantizedBf16Qmm {
    linear: Bf16Linear,
    config: AffineQuantizedConfig,
    matrices: usize,
}

/// The same product, for one row.
pub type AffineQuantizedBf16Linear = AffineQuantizedBf16Qmm;

impl AffineQuantizedBf16Qmm {
    /// Enqueues the product with matrix number `matrix` of `weight`.
    pub fn execute(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &AffineQuantizedWeight,
        matrix: usize,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let fits = (weight.matrices.len(), weight.config) == (self.matrices, self.config);
        let Some(selected) = weight.matrices.get(matrix).filter(|_| fits) else {
            let expected =
                format!("{} of {}, with a matrix number {matrix}", self.matrices, self.config.0);
            let actual = format!("{} of {}", weight.matrices.len(), weight.config.0);
            return Err(Error::Tensor { name: weight.name.clone(), expected, actual });
        };
        self.linear.execute_weight(input, selected, output)
    }
}

impl CudaBackend {
    /// Prepares an affine product for up to `tokens` rows, on a stack of `matrices`.
    pub fn prepare_affine_quantized_bf16_qmm(
        &self,
        tokens: usize,
        config: AffineQuantizedConfig,
        matrices: usize,
    ) -> Result<AffineQuantizedBf16Qmm> {
        require_some("the number of matrices", matrices)?;
        Ok(AffineQuantizedBf16Qmm {
            linear: Bf16Linear::new(self, tokens, config.0)?,
            config,
            matrices,
        })
    }

    /// Prepares an affine product for one row, on a stack of `matrices`.
    pub fn prepare_affine_quantized_bf16_linear(
        &self,
        input_features: usize,
        output_features: usize,
        matrices: usize,
        group_size: usize,
        bits: usize,
    ) -> Result<AffineQuantizedBf16Linear> {
        let config = AffineQuantizedConfig::new(input_features, output_features, group_size, bits)?;
        self.prepare_affine_quantized_bf16_qmm(1, config, matrices)
    }
}

use std::sync::Arc;

use libmir_models::Checkpoint;
use mircuda_ops::{
    AffineOffset, Encoding, ExpertBank, QuantizedRows, Weight, WeightBuilder, WeightLayout,
};

use crate::{CudaBackend, CudaTensor, Error, Result, TensorType};

/// The shape and format of one affine matrix, whose values are `code * scale + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AffineQuantizedConfig(pub(super) WeightLayout);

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
        self.0.encoding().device_bits()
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
    bank: Arc<ExpertBank>,
}

impl AffineQuantizedWeight {
    /// Repacks `tensors`, which may be dropped afterwards. The bits and the group size follow from
    /// their shapes and `input_features`.
    pub fn new(
        backend: &CudaBackend,
        tensors: AffineQuantizedTensors,
        input_features: usize,
    ) -> Result<Self> {
        let rows = HostAffine::read(backend, tensors, input_features)?;
        let mut builder = backend.weight_builder(rows.config.0.with_matrices(rows.matrices)?)?;
        rows.write(&mut builder, 0)?;
        Self::from_weight(backend, tensors.weight.name(), builder.finish()?)
    }

    fn from_weight(backend: &CudaBackend, name: &str, weight: Weight) -> Result<Self> {
        let config = AffineQuantizedConfig(weight.layout().with_matrices(1)?);
        Ok(Self {
            name: name.into(),
            config,
            bank: Arc::new(ExpertBank::new(backend.compiler(), weight)?),
        })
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
        Self::from_weight(backend, name, backend.load_weight(checkpoint, name)?)
    }

    /// The bits and group size with which it holds `matrices` matrices of that size.
    pub fn infer_config(
        &self,
        matrices: usize,
        input: usize,
        output: usize,
    ) -> Result<AffineQuantizedConfig> {
        let actual = [
            self.bank.layout().matrices(),
            self.config.output_features(),
            self.config.input_features(),
        ];
        let expected = [matrices, output, input];
        if actual != expected {
            let (expected, actual) = (format!("{expected:?}"), format!("{actual:?}"));
            return Err(Error::Tensor { name: self.name.clone(), expected, actual });
        }
        Ok(self.config)
    }

    /// Its matrices, for the general operations.
    pub fn bank(&self) -> &ExpertBank {
        &self.bank
    }

    pub(super) fn expect_bank(&self, layout: WeightLayout) -> Result<&ExpertBank> {
        expect_bank(&self.name, &self.bank, layout)
    }
}

pub(super) fn expect_bank<'a>(
    name: &str,
    bank: &'a ExpertBank,
    layout: WeightLayout,
) -> Result<&'a ExpertBank> {
    if bank.layout() != layout {
        return Err(Error::Tensor {
            name: name.into(),
            expected: layout.to_string(),
            actual: bank.layout().to_string(),
        });
    }
    Ok(bank)
}

/// A stack of affine matrices, checked and read back to the host.
pub(super) struct HostAffine {
    pub config: AffineQuantizedConfig,
    pub matrices: usize,
    codes: Vec<u32>,
    scales: Vec<f32>,
    biases: Vec<f32>,
}

impl HostAffine {
    pub fn read(
        backend: &CudaBackend,
        tensors: AffineQuantizedTensors,
        input_features: usize,
    ) -> Result<Self> {
        let (config, rows_shape) = config_of(tensors, input_features)?;
        let shape = [rows_shape, &[input_features / config.group_size()]].concat();
        Ok(Self {
            config,
            matrices: rows_shape.iter().product::<usize>() / config.output_features(),
            codes: tensors.weight.read(backend, TensorType::U32, tensors.weight.shape())?,
            scales: tensors.scales.read_floats(backend, &shape)?,
            biases: tensors.biases.read_floats(backend, &shape)?,
        })
    }

    /// Writes each matrix into the builder's, from `first_row` on.
    pub fn write(&self, builder: &mut WeightBuilder, first_row: usize) -> Result<()> {
        let (words, groups) = (self.codes.len() / self.matrices, self.scales.len() / self.matrices);
        for matrix in 0..self.matrices {
            let mut rows = QuantizedRows::default();
            rows.codes = &self.codes[matrix * words..][..words];
            rows.scales = &self.scales[matrix * groups..][..groups];
            rows.offsets = &self.biases[matrix * groups..][..groups];
            builder.select_matrix(matrix)?;
            builder.write_quantized(first_row, &rows)?;
        }
        Ok(())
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

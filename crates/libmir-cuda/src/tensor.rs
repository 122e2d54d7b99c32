use std::sync::Arc;

use bytemuck::Pod;
use libmir_models::Checkpoint;
use mircuda::{DeviceBuffer, bf16, f16};
use mircuda_ops::{Weight, WeightLayout};

use crate::{CudaBackend, Error, Result};

/// The element type of a [`CudaTensor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorType {
    /// Brain floating point, 16 bits.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Bytes, such as packed codes or 8-bit scales.
    U8,
    /// Words of packed codes.
    U32,
}

impl TensorType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::U32 => 4,
        }
    }
}

/// A named, row-major weight on the device. Clones share its memory, which never changes.
#[derive(Clone, Debug)]
pub struct CudaTensor(Arc<Tensor>);

#[derive(Debug)]
struct Tensor {
    name: String,
    shape: Vec<usize>,
    element: TensorType,
    bytes: DeviceBuffer<u8>,
    /// Views of `bytes`, for a tensor of the right type and rank.
    bf16: Option<DeviceBuffer<bf16>>,
    matrix: Option<Weight>,
}

impl CudaTensor {
    /// Uploads little-endian elements, which may lie at any address.
    pub fn from_bytes(
        backend: &CudaBackend,
        name: &str,
        element: TensorType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Self> {
        let size = shape.iter().fold(element.bytes(), |size, &side| size.saturating_mul(side));
        if size != bytes.len() {
            let expected = format!("{size} bytes, for {element:?} {shape:?}");
            return Err(Error::Tensor {
                name: name.into(),
                expected,
                actual: format!("{} bytes", bytes.len()),
            });
        }
        let bytes = backend.pool().upload(backend.stream(), bytes)?;
        let bf16 = (element == TensorType::Bf16).then(|| bytes.cast()).transpose()?;
        let matrix = match (&bf16, shape) {
            (Some(values), &[rows, columns]) if size > 0 => {
                Some(Weight::from_bf16(backend.stream(), values.view(..)?, rows, columns)?)
            }
            _ => None,
        };
        let (name, shape) = (name.into(), shape.into());
        Ok(Self(Arc::new(Tensor { name, shape, element, bytes, bf16, matrix })))
    }

    /// Uploads BF16 values.
    pub fn from_bf16(
        backend: &CudaBackend,
        name: &str,
        shape: &[usize],
        values: &[bf16],
    ) -> Result<Self> {
        Self::from_bytes(backend, name, TensorType::Bf16, shape, bytemuck::cast_slice(values))
    }

    /// Uploads a checkpoint's matrix as BF16, even a quantized one. A vector becomes a matrix of one row.
    pub fn from_checkpoint(
        backend: &CudaBackend,
        checkpoint: &Checkpoint,
        name: &str,
    ) -> Result<Self> {
        let matrix = checkpoint.tensor(name)?;
        let (rows, columns) = (matrix.rows(), matrix.columns());
        let mut values = vec![bf16::ZERO; rows * columns];
        matrix.read_bf16(0..rows, 0..columns, &mut values)?;
        Self::from_bf16(backend, name, &[rows, columns], &values)
    }

    /// The name that errors call it by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its sides, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// Its element type.
    pub fn element(&self) -> TensorType {
        self.0.element
    }

    /// Its memory.
    pub fn as_bytes(&self) -> &DeviceBuffer<u8> {
        &self.0.bytes
    }

    /// Its values, if they are BF16.
    pub fn as_bf16(&self) -> Option<&DeviceBuffer<bf16>> {
        self.0.bf16.as_ref()
    }

    /// Itself as a weight for the general operations, if it is a BF16 matrix.
    pub fn as_weight(&self) -> Option<&Weight> {
        self.0.matrix.as_ref()
    }

    pub(crate) fn expect_weight(&self, layout: WeightLayout) -> Result<&Weight> {
        let weight = self.as_weight().filter(|weight| weight.layout() == layout);
        weight.ok_or_else(|| self.mismatch(layout.to_string()))
    }

    pub(crate) fn expect_bf16(&self, shape: &[usize]) -> Result<&DeviceBuffer<bf16>> {
        let values = self.as_bf16().filter(|_| self.has_shape(shape));
        values.ok_or_else(|| self.mismatch(format!("Bf16 {shape:?}")))
    }

    /// Waits for its bytes, and returns them as `T`.
    pub(crate) fn read<T: Pod>(
        &self,
        backend: &CudaBackend,
        element: TensorType,
        shape: &[usize],
    ) -> Result<Vec<T>> {
        if self.element() != element || !self.has_shape(shape) {
            return Err(self.mismatch(format!("{element:?} {shape:?}")));
        }
        Ok(backend.stream().read(&self.as_bytes().cast()?)?)
    }

    pub(crate) fn read_floats(&self, backend: &CudaBackend, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(match self.element() {
            element @ TensorType::Bf16 => {
                self.read(backend, element, shape)?.into_iter().map(bf16::to_f32).collect()
            }
            element @ TensorType::F16 => {
                self.read(backend, element, shape)?.into_iter().map(f16::to_f32).collect()
            }
            _ => self.read(backend, TensorType::F32, shape)?,
        })
    }

    /// A leading side of 1 changes nothing: a vector may be a matrix of one row.
    fn has_shape(&self, shape: &[usize]) -> bool {
        self.shape() == shape || self.shape().strip_prefix(&[1]) == Some(shape)
    }

    pub(crate) fn mismatch(&self, expected: String) -> Error {
        let actual = format!("{:?} {:?}", self.element(), self.shape());
        Error::Tensor { name: self.name().into(), expected, actual }
    }
}

//! One tensor's elements. A file's bytes may have any alignment, so they are never cast in place.

use std::{ops::Range, sync::Arc};

use half::{bf16, f16, slice::HalfFloatSliceExt};
use memmap2::Mmap;
use safetensors::Dtype;

use super::noise::Noise;
use crate::{Error, Result};

/// The types of dense values, and of scales.
pub(crate) const FLOAT_TYPES: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];
/// Elements converted at a time through a buffer on the stack.
const STAGED_ELEMENTS: usize = 256;

/// Clones share the elements.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: Dtype,
    pub(super) data: Data,
}

#[derive(Clone)]
pub(super) enum Data {
    Mapped { file: Arc<Mmap>, bytes: Range<usize> },
    Random(Noise),
}

impl Tensor {
    pub(crate) fn check_type(&self, name: &str, types: &[Dtype]) -> Result<()> {
        if types.contains(&self.dtype) {
            return Ok(());
        }
        let names: Vec<_> = types.iter().map(Dtype::to_string).collect();
        let expected = match names.split_last() {
            Some((last, others @ [_, ..])) => format!("{} or {last}", others.join(", ")),
            _ => names.concat(),
        };
        Err(Error::TensorType { name: name.into(), expected, actual: self.dtype.to_string() })
    }

    /// The stored bytes. A random tensor has none.
    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::Mapped { file, bytes } => &file[bytes.clone()],
            Data::Random(_) => &[],
        }
    }

    /// The stored bytes, as little-endian words.
    pub(crate) fn words(&self) -> &[[u8; 4]] {
        self.bytes().as_chunks().0
    }

    /// What a random tensor's values follow from.
    pub(crate) fn random_key(&self) -> Option<u64> {
        match self.data {
            Data::Mapped { .. } => None,
            Data::Random(noise) => Some(noise.key),
        }
    }

    /// Copies the elements from index `first` on, of a tensor of one of the `FLOAT_TYPES`.
    pub(crate) fn copy_f32(&self, first: usize, out: &mut [f32]) {
        if let Data::Random(noise) = self.data {
            return noise.fill(first, out);
        }
        let bytes = self.elements(first, out.len());
        match self.dtype {
            Dtype::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            // A shift vectorizes, which `bf16::to_f32` with its test for NaN does not.
            Dtype::BF16 => {
                for (value, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
                }
            }
            _ => {
                let mut staged = [f16::ZERO; STAGED_ELEMENTS];
                let pieces = bytes.chunks(size_of_val(&staged));
                for (out, bytes) in out.chunks_mut(STAGED_ELEMENTS).zip(pieces) {
                    let staged = &mut staged[..out.len()];
                    bytemuck::cast_slice_mut(staged).copy_from_slice(bytes);
                    staged.convert_to_f32_slice(out);
                }
            }
        }
    }

    pub(crate) fn copy_bf16(&self, first: usize, out: &mut [bf16]) {
        if let (Data::Mapped { .. }, Dtype::BF16) = (&self.data, self.dtype) {
            let bytes = self.elements(first, out.len());
            return bytemuck::cast_slice_mut(out).copy_from_slice(bytes);
        }
        let mut staged = [0.0; STAGED_ELEMENTS];
        for (piece, out) in out.chunks_mut(STAGED_ELEMENTS).enumerate() {
            let staged = &mut staged[..out.len()];
            self.copy_f32(first + piece * STAGED_ELEMENTS, staged);
            out.convert_from_f32_slice(staged);
        }
    }

    fn elements(&self, first: usize, count: usize) -> &[u8] {
        let size = self.dtype.bitsize() / 8;
        &self.bytes()[first * size..][..count * size]
    }
}

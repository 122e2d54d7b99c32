//! Reads any rectangle of a tensor, converting as it copies.

use std::{fmt, ops::Range};

use half::{bf16, f16, slice::HalfFloatSliceExt};
use rayon::prelude::*;
use safetensors::Dtype;

use super::{Data, Tensor};
use crate::{Error, Result};

/// Elements for each parallel task. A smaller read stays on the calling thread.
const TASK_ELEMENTS: usize = 1 << 17;
/// Elements converted at a time through a buffer on the stack.
const STAGED_ELEMENTS: usize = 256;

/// The type in which a checkpoint holds a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum StoredType {
    /// Brain floating point, 16 bits.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl StoredType {
    /// Bits for each element.
    pub fn bits(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 16,
            Self::F32 => 32,
        }
    }
}

impl fmt::Display for StoredType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Bf16 => "BF16",
            Self::F16 => "F16",
            Self::F32 => "F32",
        })
    }
}

/// A row-major view of a tensor. Nothing is copied until a part of it is read.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    name: &'a str,
    rows: usize,
    columns: usize,
    stored_type: StoredType,
    data: &'a Data,
}

impl<'a> Matrix<'a> {
    pub(crate) fn new(name: &'a str, tensor: &'a Tensor) -> Result<Self> {
        let stored_type = match tensor.dtype {
            Dtype::BF16 => StoredType::Bf16,
            Dtype::F16 => StoredType::F16,
            Dtype::F32 => StoredType::F32,
            other => {
                return Err(Error::TensorType { name: name.into(), actual: other.to_string() });
            }
        };
        let (rows, columns) = match tensor.shape[..] {
            [columns] => (1, columns),
            [rows, columns] => (rows, columns),
            _ => return Err(Error::TensorRank { name: name.into(), actual: tensor.shape.clone() }),
        };
        Ok(Self { name, rows, columns, stored_type, data: &tensor.data })
    }

    /// The name in the checkpoint.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// Output features. A vector is one row.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Input features.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The type in the checkpoint.
    pub fn stored_type(&self) -> StoredType {
        self.stored_type
    }

    /// Fills `out` with a rectangle, row after row, rounded to the nearest BF16.
    ///
    /// `out` must have exactly the rectangle's size. A large read runs on rayon's threads.
    pub fn read_bf16(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [bf16],
    ) -> Result<()> {
        self.read(rows, columns, out, Self::copy_bf16)
    }

    /// Like [`read_bf16`](Self::read_bf16), without rounding.
    pub fn read_f32(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        self.read(rows, columns, out, Self::copy_f32)
    }

    fn read<T: Send>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        copy: fn(&Self, usize, &mut [T]),
    ) -> Result<()> {
        self.check(&rows, &columns, out.len())?;
        if out.is_empty() {
            return Ok(());
        }
        let width = columns.len();
        let task_rows = TASK_ELEMENTS.div_ceil(width);
        let run_task = |(task, out): (usize, &mut [T])| {
            let first = (rows.start + task * task_rows) * self.columns + columns.start;
            // Whole rows lie back to back, and so are one run.
            let run = if width == self.columns { out.len() } else { width };
            for (row, out) in out.chunks_mut(run).enumerate() {
                copy(self, first + row * self.columns, out);
            }
        };
        if rows.len() <= task_rows {
            run_task((0, out));
        } else {
            out.par_chunks_mut(task_rows * width).enumerate().for_each(run_task);
        }
        Ok(())
    }

    fn check(&self, rows: &Range<usize>, columns: &Range<usize>, actual: usize) -> Result<()> {
        let fits = |range: &Range<usize>, size| range.start <= range.end && range.end <= size;
        if !fits(rows, self.rows) || !fits(columns, self.columns) {
            return Err(Error::OutOfRange {
                name: self.name.into(),
                rows: rows.clone(),
                columns: columns.clone(),
                shape: [self.rows, self.columns],
            });
        }
        let expected = rows.len() * columns.len();
        if actual != expected {
            return Err(Error::OutputLength { name: self.name.into(), expected, actual });
        }
        Ok(())
    }

    /// Copies the elements from index `first` on. The file's bytes may have any alignment.
    fn copy_f32(&self, first: usize, out: &mut [f32]) {
        let bytes = match self.data {
            Data::Random(noise) => return noise.fill(first, out),
            Data::Mapped { file, bytes } => self.elements(&file[bytes.clone()], first, out.len()),
        };
        match self.stored_type {
            StoredType::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            // A shift vectorizes, which `bf16::to_f32` with its test for NaN does not.
            StoredType::Bf16 => {
                for (value, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
                }
            }
            StoredType::F16 => {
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

    fn copy_bf16(&self, first: usize, out: &mut [bf16]) {
        if let (Data::Mapped { file, bytes }, StoredType::Bf16) = (self.data, self.stored_type) {
            let bytes = self.elements(&file[bytes.clone()], first, out.len());
            return bytemuck::cast_slice_mut(out).copy_from_slice(bytes);
        }
        let mut staged = [0.0; STAGED_ELEMENTS];
        for (piece, out) in out.chunks_mut(STAGED_ELEMENTS).enumerate() {
            let staged = &mut staged[..out.len()];
            self.copy_f32(first + piece * STAGED_ELEMENTS, staged);
            out.convert_from_f32_slice(staged);
        }
    }

    fn elements<'b>(&self, tensor: &'b [u8], first: usize, count: usize) -> &'b [u8] {
        let size = self.stored_type.bits() / 8;
        &tensor[first * size..][..count * size]
    }
}

impl fmt::Debug for Matrix<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, rows, columns, stored_type, .. } = self;
        write!(formatter, "Matrix({name}: {stored_type} [{rows}, {columns}])")
    }
}

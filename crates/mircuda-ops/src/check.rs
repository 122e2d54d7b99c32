//! The checks that stand between a caller and a raw launch.

use std::fmt::Display;

use bytemuck::Pod;
use mircuda::DeviceBuffer;

use crate::{Error, Result};

/// The widest head that attention and RoPE take.
pub(crate) const MAX_HEAD_SIZE: usize = 512;

/// Kernels count rows and features in 32 bits, and this leaves them room to round up.
const MAX_COUNT: usize = 1 << 30;

pub(crate) fn require(
    is_valid: bool,
    name: &'static str,
    value: impl Display,
    expected: impl Display,
) -> Result<()> {
    if is_valid {
        return Ok(());
    }
    Err(refusal(name, value, expected))
}

pub(crate) fn refusal(name: &'static str, value: impl Display, expected: impl Display) -> Error {
    Error::Invalid { name, value: value.to_string(), expected: expected.to_string() }
}

/// Narrows a count that must not be zero.
pub(crate) fn count(name: &'static str, value: usize) -> Result<u32> {
    require((1..=MAX_COUNT).contains(&value), name, value, "from 1 to 2^30")?;
    Ok(value as u32)
}

pub(crate) fn at_most(name: &'static str, value: usize, limit: usize) -> Result<()> {
    require(value <= limit, name, value, format_args!("at most {limit}"))
}

pub(crate) fn positive(name: &'static str, value: f32) -> Result<()> {
    require(value.is_finite() && value > 0.0, name, value, "finite and above 0")
}

/// A buffer with the name that errors call it by.
pub(crate) struct Operand<'a, T: Pod>(pub &'static str, pub &'a DeviceBuffer<T>);

impl<T: Pod> Operand<'_, T> {
    /// How many rows of `row` elements it holds.
    pub(crate) fn rows(&self, row: u32) -> Result<u32> {
        let (operand, row, actual) = (self.0, row as usize, self.1.len());
        if actual == 0 || !actual.is_multiple_of(row) {
            return Err(Error::Rows { operand, row, actual });
        }
        count("the number of rows", actual / row)
    }

    pub(crate) fn has_shape(&self, rows: u32, columns: u32) -> Result<&Self> {
        let (expected, actual) = (rows as usize * columns as usize, self.1.len());
        if actual != expected {
            return Err(Error::Length { operand: self.0, expected, actual });
        }
        Ok(self)
    }

    pub(crate) fn is_aligned(&self) -> Result<&Self> {
        if !self.1.is_aligned_to(16) {
            return Err(Error::Misaligned { operand: self.0 });
        }
        Ok(self)
    }

    pub(crate) fn is_apart_from<U: Pod>(&self, input: &Operand<U>) -> Result<&Self> {
        if self.1.overlaps(input.1) {
            return Err(Error::Overlap { output: self.0, input: input.0 });
        }
        Ok(self)
    }
}

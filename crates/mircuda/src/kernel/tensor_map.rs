use bytemuck::Pod;
use mircuda_sys as sys;

use crate::{DeviceBuffer, Error, Result, Stream, Swizzle, bf16};

/// Bulk copies address memory in units of this many bytes.
const UNIT: usize = 16;
const MAX_EXTENT: usize = 1 << 32;
const MAX_BOX_EXTENT: usize = 256;

/// An element type that a [`TensorMap`] can describe: `bf16`, `f32`, `u8`, `u32` or `u64`.
pub trait TensorMapElement: Pod + sealed::Element {}

mod sealed {
    pub trait Element {
        const ELEMENT: mircuda_sys::TensorElement;
    }
}

macro_rules! elements {
    ($($type:ty => $element:ident),+) => {$(
        impl TensorMapElement for $type {}
        impl sealed::Element for $type {
            const ELEMENT: sys::TensorElement = sys::TensorElement::$element;
        }
    )+};
}
elements!(bf16 => Bf16, f32 => F32, u8 => U8, u32 => U32, u64 => U64);

/// Describes a matrix to Hopper's bulk copies. A kernel takes it in a `__grid_constant__` parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// A map of nothing, for a parameter that the kernel will not use.
    pub const fn zeroed() -> Self {
        Self([0; 16])
    }

    /// Describes the row-major matrix of `shape` (columns, rows) at the start of `buffer`, to be
    /// copied in boxes of `box_shape`. The part of a box outside the matrix reads as zero.
    ///
    /// The buffer, `row_stride` (in elements) and a box's row must be multiples of 16 bytes. A box
    /// is at most 256 by 256, and its row fits the swizzle's span.
    ///
    /// This is a use of the buffer, as [`Stream::pointer`] is. A map that is kept needs that call
    /// again for each launch.
    pub fn tiled<T: TensorMapElement>(
        stream: &Stream,
        buffer: &DeviceBuffer<T>,
        shape: [usize; 2],
        row_stride: usize,
        box_shape: [usize; 2],
        swizzle: Swizzle,
    ) -> Result<Self> {
        let invalid = |reason| Error::invalid("tensor map", reason);
        check_matrix(shape, row_stride, size_of::<T>(), buffer.len()).map_err(invalid)?;
        check_box(box_shape, size_of::<T>(), swizzle).map_err(invalid)?;
        if !buffer.is_aligned_to(UNIT) {
            return Err(invalid(format!("the buffer is not aligned to {UNIT} bytes")));
        }
        let tensor = sys::TiledTensor {
            address: stream.address(buffer)?,
            element: T::ELEMENT,
            shape: shape.map(|extent| extent as u64),
            row_stride_bytes: (row_stride * size_of::<T>()) as u64,
            box_shape: box_shape.map(|extent| extent as u32),
            swizzle,
        };
        Ok(Self(tensor.encode(stream.context().raw())?))
    }
}

fn check_matrix(shape: [usize; 2], stride: usize, size: usize, len: usize) -> Result<(), String> {
    let [columns, rows] = shape;
    if shape.iter().any(|extent| !(1..=MAX_EXTENT).contains(extent)) {
        return Err(format!("the shape {shape:?} is not from 1 to {MAX_EXTENT}"));
    }
    if stride < columns {
        return Err(format!("a row stride of {stride} is less than the {columns} columns"));
    }
    let stride_bytes = stride.saturating_mul(size);
    if !stride_bytes.is_multiple_of(UNIT) {
        return Err(format!("a row stride of {stride_bytes} bytes is no multiple of {UNIT}"));
    }
    let needed = (rows - 1).saturating_mul(stride).saturating_add(columns);
    if needed > len {
        return Err(format!("the matrix spans {needed} elements, and the buffer has {len}"));
    }
    Ok(())
}

fn check_box(shape: [usize; 2], size: usize, swizzle: Swizzle) -> Result<(), String> {
    if shape.iter().any(|extent| !(1..=MAX_BOX_EXTENT).contains(extent)) {
        return Err(format!("the box {shape:?} is not from 1 to {MAX_BOX_EXTENT}"));
    }
    let row_bytes = shape[0] * size;
    if !row_bytes.is_multiple_of(UNIT) {
        return Err(format!("a box row of {row_bytes} bytes is no multiple of {UNIT}"));
    }
    match swizzle.span() {
        Some(span) if row_bytes > span => {
            Err(format!("a box row of {row_bytes} bytes exceeds the swizzle's {span}"))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_the_layout_that_kernels_expect() {
        assert_eq!((size_of::<TensorMap>(), align_of::<TensorMap>()), (128, 64));
    }

    #[test]
    fn the_matrix_must_lie_inside_the_buffer() {
        assert_eq!(check_matrix([60, 3], 64, 2, 188), Ok(()));
        assert!(check_matrix([60, 3], 64, 2, 187).unwrap_err().contains("spans 188"));
        assert!(check_matrix([60, 0], 64, 2, 188).unwrap_err().contains("shape"));
        assert!(check_matrix([60, 3], 56, 2, 188).unwrap_err().contains("less than"));
        assert!(check_matrix([60, 3], 60, 2, 188).unwrap_err().contains("120 bytes"));
        assert!(check_matrix([60, 3], usize::MAX, 2, 188).is_err());
    }

    #[test]
    fn the_box_must_suit_the_hardware() {
        assert_eq!(check_box([64, 256], 2, Swizzle::Bytes128), Ok(()));
        assert_eq!(check_box([256, 1], 4, Swizzle::None), Ok(()));
        assert!(check_box([64, 257], 2, Swizzle::None).unwrap_err().contains("256"));
        assert!(check_box([4, 8], 2, Swizzle::None).unwrap_err().contains("8 bytes"));
        assert!(check_box([64, 8], 2, Swizzle::Bytes64).unwrap_err().contains("swizzle"));
    }
}

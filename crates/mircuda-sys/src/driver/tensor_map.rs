use std::ptr;

use cudarc::driver::sys::{
    CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use super::{Context, DeviceAddress};
use crate::Result;
use crate::library::call;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorElement {
    /// `u8`.
    U8,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// `bf16`.
    Bf16,
    /// `f32`.
    F32,
}

/// How a bulk copy permutes the 16-byte chunks of a box in shared memory, to avoid bank conflicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Swizzle {
    /// Rows are stored as they are.
    None,
    /// Within spans of 32 bytes.
    Bytes32,
    /// Within spans of 64 bytes.
    Bytes64,
    /// Within spans of 128 bytes.
    Bytes128,
}

impl Swizzle {
    /// The bytes of a span, which a row of the box must fit in.
    pub fn span(self) -> Option<usize> {
        match self {
            Self::None => None,
            Self::Bytes32 => Some(32),
            Self::Bytes64 => Some(64),
            Self::Bytes128 => Some(128),
        }
    }
}

/// A row-major matrix that bulk copies move a box at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TiledTensor {
    /// Its first element.
    pub address: DeviceAddress,
    /// The type of its elements.
    pub element: TensorElement,
    /// Its columns and rows.
    pub shape: [u64; 2],
    /// The bytes from one row to the next.
    pub row_stride_bytes: u64,
    /// The columns and rows of a box.
    pub box_shape: [u32; 2],
    /// The layout of a box in shared memory.
    pub swizzle: Swizzle,
}

impl TiledTensor {
    /// Encodes its tensor map: zeros outside the matrix, and L2 requests of 128 bytes.
    pub fn encode(&self, context: &Context) -> Result<[u64; 16]> {
        let element = match self.element {
            TensorElement::U8 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            TensorElement::U64 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
            TensorElement::U32 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            TensorElement::Bf16 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            TensorElement::F32 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        };
        let swizzle = match self.swizzle {
            Swizzle::None => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let element_strides = [1_u32; 2];
        let mut map = CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array has an entry a dimension, but for the strides, which skip the first.
        // The address is only encoded.
        unsafe {
            call!(
                context,
                cuTensorMapEncodeTiled(
                    &mut map,
                    element,
                    2,
                    ptr::without_provenance_mut(self.address as usize),
                    self.shape.as_ptr(),
                    &self.row_stride_bytes,
                    self.box_shape.as_ptr(),
                    element_strides.as_ptr(),
                    CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle,
                    CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            )
        }?;
        Ok(map.opaque)
    }
}

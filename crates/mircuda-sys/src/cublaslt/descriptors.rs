//! Describes a row-major product to the library.

use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtMatmulDescAttributes_t, cublasLtMatmulDescOpaque_t,
    cublasLtMatmulPreferenceOpaque_t, cublasLtMatrixLayoutOpaque_t, cublasLtReductionScheme_t,
    cudaDataType,
};

use super::api::{Api, Owned};
use crate::Result;
use crate::library::call;

/// The bytes that every operand must be aligned to.
pub const ALIGNMENT: usize = 16;
/// What NVIDIA recommends for Hopper.
const MAX_WORKSPACE_BYTES: u64 = 32 << 20;
/// `CUBLAS_OP_T`.
const TRANSPOSE: i32 = 1;

/// The type of a product's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// `bf16`.
    Bf16,
    /// `f32`.
    F32,
}

type Layout = Owned<cublasLtMatrixLayoutOpaque_t>;

/// The library is column-major, so it sees every matrix transposed and is asked for
/// `output^T = weight * input^T`.
pub(super) struct Descriptors {
    pub(super) operation: Owned<cublasLtMatmulDescOpaque_t>,
    pub(super) weight: Layout,
    pub(super) input: Layout,
    pub(super) output: Layout,
}

impl Descriptors {
    pub(super) fn new(api: &Api, [m, n, k]: [u32; 3], output: Output) -> Result<Self> {
        let output = match output {
            Output::Bf16 => cudaDataType::CUDA_R_16BF,
            Output::F32 => cudaDataType::CUDA_R_32F,
        };
        Ok(Self {
            operation: operation(api)?,
            weight: layout(api, cudaDataType::CUDA_R_16BF, k, n)?,
            input: layout(api, cudaDataType::CUDA_R_16BF, k, m)?,
            output: layout(api, output, n, m)?,
        })
    }
}

fn operation(api: &Api) -> Result<Owned<cublasLtMatmulDescOpaque_t>> {
    let (sums, scales) = (cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F);
    let first_operand = cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
    let (value, size) = (std::ptr::from_ref(&TRANSPOSE).cast(), size_of_val(&TRANSPOSE));
    // SAFETY: the two functions are a pair, and the attribute is a 32-bit integer.
    unsafe {
        let create = |raw| call!(api, cublasLtMatmulDescCreate(raw, sums, scales));
        let operation = Owned::new(create, api.cublasLtMatmulDescDestroy)?;
        call!(api, cublasLtMatmulDescSetAttribute(operation.raw(), first_operand, value, size))?;
        Ok(operation)
    }
}

fn layout(api: &Api, element: cudaDataType, rows: u32, columns: u32) -> Result<Layout> {
    let (rows, columns, stride) = (rows.into(), columns.into(), rows.into());
    // SAFETY: the two functions are a pair.
    unsafe {
        let create =
            |raw| call!(api, cublasLtMatrixLayoutCreate(raw, element, rows, columns, stride));
        Owned::new(create, api.cublasLtMatrixLayoutDestroy)
    }
}

/// Limits the search to algorithms that accept [`ALIGNMENT`] and add partial sums in `f32`.
pub(super) fn preference(api: &Api) -> Result<Owned<cublasLtMatmulPreferenceOpaque_t>> {
    // SAFETY: the two functions are a pair.
    let preference = unsafe {
        let create = |raw| call!(api, cublasLtMatmulPreferenceCreate(raw));
        Owned::new(create, api.cublasLtMatmulPreferenceDestroy)
    }?;
    let set = |attribute, value: &[u8]| {
        let (raw, size, value) = (preference.raw(), value.len(), value.as_ptr().cast());
        // SAFETY: the value has `size` bytes, which the library checks against the attribute's.
        unsafe { call!(api, cublasLtMatmulPreferenceSetAttribute(raw, attribute, value, size)) }
    };
    let reduction = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &MAX_WORKSPACE_BYTES.to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduction.to_ne_bytes())?;
    for operand in [
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    ] {
        set(operand, &(ALIGNMENT as u32).to_ne_bytes())?;
    }
    Ok(preference)
}

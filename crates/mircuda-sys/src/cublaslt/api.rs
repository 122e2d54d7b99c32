use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use cudarc::cublaslt::sys::*;

use crate::library::{Caller, Code, Handle, LibraryName, description, function_table};
use crate::{Error, Result};

pub(super) const NOT_SUPPORTED: Code = cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as Code;

const CUBLASLT: LibraryName =
    LibraryName { title: "cuBLASLt", files: &["libcublasLt.so.13", "libcublasLt.so.12"] };

function_table!(struct Api in CUBLASLT {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusString(Code) -> *const c_char;
    fn cublasLtCreate(*mut cublasLtHandle_t) -> Code;
    fn cublasLtDestroy(cublasLtHandle_t) -> Code;

    fn cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType) -> Code;
    fn cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) -> Code;
    fn cublasLtMatmulDescSetAttribute(
        cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void, usize,
    ) -> Code;
    fn cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType, u64, u64, i64) -> Code;
    fn cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t) -> Code;
    fn cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t) -> Code;
    fn cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) -> Code;
    fn cublasLtMatmulPreferenceSetAttribute(
        cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize,
    ) -> Code;

    fn cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, c_int,
        *mut cublasLtMatmulHeuristicResult_t, *mut c_int,
    ) -> Code;
    // Device addresses and the stream are declared as the driver types them.
    fn cublasLtMatmul(
        cublasLtHandle_t, cublasLtMatmulDesc_t, *const f32, u64, cublasLtMatrixLayout_t, u64,
        cublasLtMatrixLayout_t, *const f32, u64, cublasLtMatrixLayout_t, u64,
        cublasLtMatrixLayout_t, *const cublasLtMatmulAlgo_t, u64, usize,
        cudarc::driver::sys::CUstream,
    ) -> Code;
});

impl Caller for Api {
    type Table = Self;

    fn enter(&self) -> Result<&Self> {
        Ok(self)
    }

    fn failure(&self, function: &'static str, code: Code) -> Error {
        // SAFETY: it returns a static string for any code.
        let description = unsafe { description((self.cublasLtGetStatusString)(code)) };
        Error::Call { function, code, description }
    }
}

/// An object of the library, destroyed when dropped.
#[derive(Debug)]
pub(super) struct Owned<T> {
    handle: Handle<T>,
    destroy: unsafe extern "C" fn(*mut T) -> Code,
}

impl<T> Owned<T> {
    /// # Safety
    /// When `create` succeeds, it has stored an object that `destroy` takes.
    pub(super) unsafe fn new(
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: unsafe extern "C" fn(*mut T) -> Code,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        create(&mut raw)?;
        Ok(Self { handle: Handle(raw), destroy })
    }

    pub(super) fn raw(&self) -> *mut T {
        self.handle.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's last use, and `new` was promised that the two belong together.
        unsafe { (self.destroy)(self.raw()) };
    }
}

//! The driver's functions, under the symbols that CUDA 13.0's `cuda.h` selects.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::*;

use crate::library::{Caller, Code, LibraryName, description, function_table};
use crate::{Error, Result};

pub(super) const OUT_OF_MEMORY: Code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code;
pub(super) const NO_DEVICE: Code = CUresult::CUDA_ERROR_NO_DEVICE as Code;
pub(super) const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;
pub(super) const NOT_FOUND: Code = CUresult::CUDA_ERROR_NOT_FOUND as Code;
pub(super) const INVALID_VALUE: Code = CUresult::CUDA_ERROR_INVALID_VALUE as Code;

const DRIVER: LibraryName = LibraryName { title: "the NVIDIA driver", files: &["libcuda.so.1"] };

// Every driver has this table, so one that is too old for the other can still say its version.
function_table!(struct Probe in DRIVER {
    fn cuDriverGetVersion(*mut c_int) -> Code;
});

function_table!(struct Api in DRIVER {
    fn cuInit(c_uint) -> Code;
    fn cuGetErrorString(Code, *mut *const c_char) -> Code;

    fn cuDeviceGetCount(*mut c_int) -> Code;
    fn cuDeviceGet(*mut CUdevice, c_int) -> Code;
    fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> Code;
    fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> Code;
    fn cuDeviceTotalMem_v2(*mut usize, CUdevice) -> Code;
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> Code;
    fn cuCtxGetCurrent(*mut CUcontext) -> Code;
    fn cuCtxSetCurrent(CUcontext) -> Code;

    fn cuStreamCreate(*mut CUstream, c_uint) -> Code;
    fn cuStreamDestroy_v2(CUstream) -> Code;
    fn cuStreamQuery(CUstream) -> Code;
    fn cuStreamSynchronize(CUstream) -> Code;
    fn cuStreamWaitEvent(CUstream, CUevent, c_uint) -> Code;
    fn cuEventCreate(*mut CUevent, c_uint) -> Code;
    fn cuEventDestroy_v2(CUevent) -> Code;
    fn cuEventRecord(CUevent, CUstream) -> Code;
    fn cuEventQuery(CUevent) -> Code;
    fn cuEventSynchronize(CUevent) -> Code;
    fn cuEventElapsedTime_v2(*mut f32, CUevent, CUevent) -> Code;

    fn cuMemGetInfo_v2(*mut usize, *mut usize) -> Code;
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize) -> Code;
    fn cuMemFree_v2(CUdeviceptr) -> Code;
    fn cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps) -> Code;
    fn cuMemPoolDestroy(CUmemoryPool) -> Code;
    fn cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void) -> Code;
    fn cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void) -> Code;
    fn cuMemPoolTrimTo(CUmemoryPool, usize) -> Code;
    fn cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream) -> Code;
    fn cuMemFreeAsync(CUdeviceptr, CUstream) -> Code;
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> Code;
    fn cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint) -> Code;
    fn cuMemFreeHost(*mut c_void) -> Code;
    fn cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream) -> Code;
    fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> Code;
    fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> Code;
    fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream) -> Code;

    fn cuModuleLoadDataEx(
        *mut CUmodule, *const c_void, c_uint, *mut CUjit_option, *mut *mut c_void,
    ) -> Code;
    fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> Code;
    fn cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction) -> Code;
    fn cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int) -> Code;
    fn cuFuncGetParamInfo(CUfunction, usize, *mut usize, *mut usize) -> Code;
    fn cuLaunchKernelEx(
        *const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void,
    ) -> Code;

    fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode) -> Code;
    fn cuStreamEndCapture(CUstream, *mut CUgraph) -> Code;
    fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64) -> Code;
    fn cuGraphDestroy(CUgraph) -> Code;
    fn cuGraphLaunch(CUgraphExec, CUstream) -> Code;
    fn cuGraphExecDestroy(CUgraphExec) -> Code;

    fn cuTensorMapEncodeTiled(
        *mut CUtensorMap, CUtensorMapDataType, u32, *mut c_void, *const u64, *const u64,
        *const u32, *const u32, CUtensorMapInterleave, CUtensorMapSwizzle,
        CUtensorMapL2promotion, CUtensorMapFloatOOBfill,
    ) -> Code;
});

impl Api {
    pub(super) fn describe(&self, code: Code) -> String {
        let mut text = ptr::null();
        // SAFETY: the driver stores a static string, or null for a code that it does not know.
        unsafe {
            (self.cuGetErrorString)(code, &mut text);
            description(text)
        }
    }
}

impl Caller for Api {
    type Table = Self;

    fn enter(&self) -> Result<&Self> {
        Ok(self)
    }

    fn failure(&self, function: &'static str, code: Code) -> Error {
        match code {
            OUT_OF_MEMORY => Error::OutOfMemory { function },
            _ => Error::Call { function, code, description: self.describe(code) },
        }
    }
}

impl Caller for Probe {
    type Table = Self;

    fn enter(&self) -> Result<&Self> {
        Ok(self)
    }

    fn failure(&self, function: &'static str, code: Code) -> Error {
        DRIVER.missing(format!("{function} failed with code {code}, as a toolkit's stub does"))
    }
}

/// Whether the driver documents `code` as leaving the process unable to use the device.
pub(super) fn is_sticky(code: Code) -> bool {
    use cudaError_enum::*;
    [
        CUDA_ERROR_ECC_UNCORRECTABLE,
        CUDA_ERROR_CONTAINED,
        CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_LAUNCH_TIMEOUT,
        CUDA_ERROR_ASSERT,
        CUDA_ERROR_HARDWARE_STACK_ERROR,
        CUDA_ERROR_ILLEGAL_INSTRUCTION,
        CUDA_ERROR_MISALIGNED_ADDRESS,
        CUDA_ERROR_INVALID_ADDRESS_SPACE,
        CUDA_ERROR_INVALID_PC,
        CUDA_ERROR_LAUNCH_FAILED,
        CUDA_ERROR_TENSOR_MEMORY_LEAK,
        CUDA_ERROR_MPS_CLIENT_TERMINATED,
        CUDA_ERROR_EXTERNAL_DEVICE,
    ]
    .into_iter()
    .any(|sticky| sticky as Code == code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_crashed_device_is_sticky() {
        assert!([700, 710, 716, 719].into_iter().all(is_sticky));
        let unknown_to_the_bindings = 12_345;
        assert!(
            ![OUT_OF_MEMORY, NOT_READY, 701, unknown_to_the_bindings].into_iter().any(is_sticky)
        );
    }
}

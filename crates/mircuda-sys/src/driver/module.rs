use std::ffi::{CStr, c_int, c_void};
use std::{mem, ptr};

use cudarc::driver::sys::CUfunction_attribute_enum::*;
use cudarc::driver::sys::{
    CUfunc_st, CUfunction_attribute, CUjit_option, CUlaunchAttribute, CUlaunchAttributeID,
    CUlaunchConfig, CUmod_st, CUstream,
};

use super::api::{INVALID_VALUE, NOT_FOUND};
use super::{Context, Stream};
use crate::library::{Handle, call};
use crate::{Error, Result};

/// Device code. It stays loaded for the life of the process, so no launch can outlive it.
#[derive(Debug)]
pub struct Module {
    context: &'static Context,
    raw: Handle<CUmod_st>,
}

impl Module {
    /// Loads a fatbin, a cubin or PTX text, at any alignment. An error carries the driver's log.
    ///
    /// # Safety
    /// The driver takes no length: a binary image must be as long as its header says.
    pub unsafe fn load(context: &'static Context, image: &[u8]) -> Result<Self> {
        // The driver wants binary images aligned, and text ended by a zero.
        let mut aligned = vec![0_u128; image.len() / size_of::<u128>() + 1];
        let mut log = [0_u8; 4096];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
        let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
        let mut raw = ptr::null_mut();
        // SAFETY: the copy has room for the image, both options have values, and the driver keeps
        // no pointer to any of them.
        unsafe {
            aligned.as_mut_ptr().cast::<u8>().copy_from(image.as_ptr(), image.len());
            call!(
                context,
                cuModuleLoadDataEx(&mut raw, aligned.as_ptr().cast(), 2, options, values)
            )
        }
        .map_err(|error| error.with_log(&log))?;
        Ok(Self { context, raw: Handle(raw) })
    }

    /// The kernel named `symbol`, if there is one.
    pub fn function(&self, symbol: &CStr) -> Result<Option<Function>> {
        let (context, mut raw) = (self.context, ptr::null_mut());
        // SAFETY: the output and the module are live.
        match unsafe { call!(context, cuModuleGetFunction(&mut raw, self.raw.0, symbol.as_ptr())) }
        {
            Err(Error::Call { code: NOT_FOUND, .. }) => Ok(None),
            found => found.map(|()| Some(Function { context, raw: Handle(raw) })),
        }
    }
}

/// A kernel. Its settings are shared by all handles to it.
#[derive(Debug)]
pub struct Function {
    context: &'static Context,
    raw: Handle<CUfunc_st>,
}

impl Function {
    /// The largest block that it can run with.
    pub fn max_threads_per_block(&self) -> Result<u32> {
        self.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
    }

    /// The bytes of shared memory that it declares itself.
    pub fn static_shared_memory(&self) -> Result<u32> {
        self.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
    }

    /// The bytes of parameter `index`, if it has that many.
    pub fn parameter_size(&self, index: usize) -> Result<Option<usize>> {
        let (context, mut offset, mut size) = (self.context, 0, 0);
        // SAFETY: the outputs and the function are live.
        match unsafe {
            call!(context, cuFuncGetParamInfo(self.raw.0, index, &mut offset, &mut size))
        } {
            Err(Error::Call { code: INVALID_VALUE, .. }) => Ok(None),
            found => found.map(|()| Some(size)),
        }
    }

    /// Lets launches ask for up to `bytes` of dynamic shared memory.
    pub fn allow_shared_memory(&self, bytes: u32) -> Result<()> {
        self.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes)
    }

    /// Lets launches use clusters of more than eight blocks.
    pub fn allow_large_clusters(&self) -> Result<()> {
        self.set_attribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    }

    /// Asks for `percent` of the largest shared memory carve-out of the L1 cache.
    pub fn prefer_carve_out(&self, percent: u32) -> Result<()> {
        self.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent)
    }

    /// Enqueues the kernel. The parameters are copied before this returns.
    ///
    /// # Safety
    /// `parameters` points to a value for each of the kernel's parameters, and with them the kernel
    /// touches only memory that it may.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        launch: &Launch,
        parameters: &[*const c_void],
    ) -> Result<()> {
        let parameters = parameters.as_ptr().cast_mut().cast();
        // SAFETY: the caller's promise. The driver only reads the parameters.
        launch.with_config(stream.raw.0, |config| unsafe {
            call!(self.context, cuLaunchKernelEx(config, self.raw.0, parameters, ptr::null_mut()))
        })
    }

    fn attribute(&self, attribute: CUfunction_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the output and the function are live.
        unsafe { call!(self.context, cuFuncGetAttribute(&mut value, attribute, self.raw.0)) }?;
        Ok(value as u32)
    }

    fn set_attribute(&self, attribute: CUfunction_attribute, value: u32) -> Result<()> {
        // SAFETY: the function is live, and the driver checks the value.
        unsafe { call!(self.context, cuFuncSetAttribute(self.raw.0, attribute, value as c_int)) }
    }
}

/// How a kernel is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks in the grid.
    pub grid: (u32, u32, u32),
    /// Threads in a block.
    pub block: (u32, u32, u32),
    /// Dynamic shared memory for each block.
    pub shared_memory_bytes: u32,
    /// Blocks in a cluster.
    pub cluster: Option<(u32, u32, u32)>,
    /// Whether it may start before the previous kernel of the stream has ended.
    pub dependent: bool,
}

impl Launch {
    fn with_config<R>(&self, stream: CUstream, call: impl FnOnce(&CUlaunchConfig) -> R) -> R {
        // SAFETY: all zeros is the attribute that the driver ignores.
        let mut attributes: [CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
        let mut count = 0;
        if let Some((x, y, z)) = self.cluster {
            let attribute = &mut attributes[count];
            attribute.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attribute.value.clusterDim.x = x;
            attribute.value.clusterDim.y = y;
            attribute.value.clusterDim.z = z;
            count += 1;
        }
        if self.dependent {
            let attribute = &mut attributes[count];
            attribute.id =
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            count += 1;
        }
        call(&CUlaunchConfig {
            gridDimX: self.grid.0,
            gridDimY: self.grid.1,
            gridDimZ: self.grid.2,
            blockDimX: self.block.0,
            blockDimY: self.block.1,
            blockDimZ: self.block.2,
            sharedMemBytes: self.shared_memory_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        })
    }
}

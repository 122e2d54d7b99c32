//! What can be asked of the driver without a context.

use std::ffi::c_int;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute_enum::*};

use super::api::{Api, NO_DEVICE, Probe};
use crate::library::{call, description};
use crate::{Error, Result, Version};

/// The fixed properties of a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceProperties {
    /// The product name.
    pub name: String,
    /// Major and minor compute capability.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that a block can opt in to, in bytes.
    pub shared_memory_per_block: usize,
    /// Device memory in bytes.
    pub total_memory: usize,
    /// Whether that memory is the host's.
    pub is_integrated: bool,
    /// Whether a [`MemoryPool`](super::MemoryPool) can be made.
    pub has_memory_pools: bool,
}

/// The newest CUDA release that the installed driver runs. It works with a driver of any age.
pub fn driver_version() -> Result<Version> {
    let mut number = 0;
    // SAFETY: the output is a live integer.
    unsafe { call!(Probe::get()?, cuDriverGetVersion(&mut number)) }?;
    Ok(Version::of_driver(number as u32))
}

/// The number of GPUs that this process can see.
pub fn device_count() -> Result<usize> {
    let api = match initialized() {
        Err(Error::Call { code: NO_DEVICE, .. }) => return Ok(0),
        api => api?,
    };
    let mut count = 0;
    // SAFETY: the output is a live integer.
    unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

/// Describes GPU `ordinal`.
pub fn device_properties(ordinal: usize) -> Result<DeviceProperties> {
    let api = initialized()?;
    let device = device(api, ordinal)?;
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the output is a live integer.
        unsafe { call!(api, cuDeviceGetAttribute(&mut value, attribute, device)) }
            .map(|()| value as u32)
    };
    let mut total_memory = 0;
    let mut name = [0; 256];
    // SAFETY: the outputs are live, and the name keeps its last zero.
    let name = unsafe {
        call!(api, cuDeviceTotalMem_v2(&mut total_memory, device))?;
        call!(api, cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int - 1, device))?;
        description(name.as_ptr())
    };
    let shared_memory = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    Ok(DeviceProperties {
        name,
        compute_capability: (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_memory_per_block: shared_memory as usize,
        total_memory,
        is_integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        has_memory_pools: attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
    })
}

pub(super) fn initialized() -> Result<&'static Api> {
    let api = Api::get()?;
    // SAFETY: it may be called any number of times, from any thread.
    unsafe { call!(api, cuInit(0)) }?;
    Ok(api)
}

pub(super) fn device(api: &Api, ordinal: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: the output is a live integer, and the driver checks the ordinal.
    unsafe { call!(api, cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(c_int::MAX))) }?;
    Ok(device)
}

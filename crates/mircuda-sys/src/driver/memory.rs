use std::ffi::c_void;
use std::{mem, ptr};

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CUmemAllocationType, CUmemLocationType, CUmemPool_attribute,
    CUmemPoolHandle_st, CUmemPoolProps,
};

use super::{Context, Stream};
use crate::Result;
use crate::library::{Handle, call};

/// An address as the device sees it.
pub type DeviceAddress = u64;

/// A stream-ordered allocator that keeps freed memory until it is trimmed.
#[derive(Debug)]
pub struct MemoryPool {
    context: &'static Context,
    raw: Handle<CUmemPoolHandle_st>,
}

impl MemoryPool {
    /// Creates an empty pool.
    pub fn new(context: &'static Context) -> Result<Self> {
        // SAFETY: zero is a valid value of every field, and the default of those not set below.
        let mut properties: CUmemPoolProps = unsafe { mem::zeroed() };
        properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = context.device;
        let mut raw = ptr::null_mut();
        // SAFETY: the output and the properties are live.
        unsafe { call!(context, cuMemPoolCreate(&mut raw, &properties)) }?;
        let pool = Self { context, raw: Handle(raw) };

        // By default a pool gives its free memory back at every synchronize.
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut never = u64::MAX;
        // SAFETY: the attribute is a 64-bit integer.
        unsafe { call!(context, cuMemPoolSetAttribute(raw, threshold, (&raw mut never).cast())) }?;
        Ok(pool)
    }

    /// Allocates uninitialized memory, which later work on `stream` may use.
    pub fn allocate(&self, stream: &Stream, bytes: usize) -> Result<DeviceAddress> {
        let mut address = 0;
        let (pool, stream) = (self.raw.0, stream.raw.0);
        // SAFETY: the output and both handles are live.
        unsafe { call!(self.context, cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream)) }?;
        Ok(address)
    }

    /// The bytes taken from the device, in use or not.
    pub fn reserved_bytes(&self) -> Result<usize> {
        let reserved = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        let mut bytes = 0_u64;
        let output = (&raw mut bytes).cast();
        // SAFETY: the attribute is a 64-bit integer.
        unsafe { call!(self.context, cuMemPoolGetAttribute(self.raw.0, reserved, output)) }?;
        Ok(bytes as usize)
    }

    /// Gives unused memory back to the device until about `bytes` are reserved.
    pub fn trim_to(&self, bytes: usize) -> Result<()> {
        // SAFETY: the pool is live.
        unsafe { call!(self.context, cuMemPoolTrimTo(self.raw.0, bytes)) }
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and the driver waits for outstanding frees.
        let _ = unsafe { call!(self.context, cuMemPoolDestroy(self.raw.0)) };
    }
}

impl Context {
    /// Allocates uninitialized memory outside any pool. Every stream may use it at once.
    pub fn allocate(&self, bytes: usize) -> Result<DeviceAddress> {
        let mut address = 0;
        // SAFETY: the output is live.
        unsafe { call!(self, cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(address)
    }

    /// Frees such memory.
    ///
    /// # Safety
    /// `address` came from [`allocate`](Self::allocate), and every use of it has ended.
    pub unsafe fn free(&self, address: DeviceAddress) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemFree_v2(address)) }
    }
}

/// Zeroed, page-locked host memory that the device can address.
#[derive(Debug)]
pub struct HostMemory {
    context: &'static Context,
    raw: Handle<c_void>,
}

impl HostMemory {
    /// Allocates `bytes`, which may be zero.
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the output is a live pointer, and after the call it points to `bytes` bytes.
        unsafe {
            call!(context, cuMemHostAlloc(&mut raw, bytes.max(1), CU_MEMHOSTALLOC_DEVICEMAP))?;
            raw.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { context, raw: Handle(raw) })
    }

    /// Its address on the host.
    pub fn as_ptr(&self) -> *mut u8 {
        self.raw.0.cast()
    }

    /// Its address in a kernel.
    pub fn device_address(&self) -> Result<DeviceAddress> {
        let mut address = 0;
        // SAFETY: the output is live, and the memory was allocated as mapped.
        unsafe { call!(self.context, cuMemHostGetDevicePointer_v2(&mut address, self.raw.0, 0)) }?;
        Ok(address)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: whoever gave the address to the device promised that its work has ended.
        let _ = unsafe { call!(self.context, cuMemFreeHost(self.raw.0)) };
    }
}

impl Stream {
    /// Returns an allocation to its pool after the work enqueued so far.
    ///
    /// # Safety
    /// `address` came from [`MemoryPool::allocate`], and every use of it is ordered before this.
    pub unsafe fn free(&self, address: DeviceAddress) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context, cuMemFreeAsync(address, self.raw.0)) }
    }

    /// Enqueues the zeroing of `bytes` bytes.
    ///
    /// # Safety
    /// The range stays allocated until the work ends.
    pub unsafe fn zero(&self, address: DeviceAddress, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unless_empty(bytes, || unsafe {
            call!(self.context, cuMemsetD8Async(address, 0, bytes, self.raw.0))
        })
    }

    /// Enqueues a copy within the device.
    ///
    /// # Safety
    /// The ranges are disjoint and stay allocated until the copy ends.
    pub unsafe fn copy(&self, from: DeviceAddress, to: DeviceAddress, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unless_empty(bytes, || unsafe {
            call!(self.context, cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw.0))
        })
    }

    /// Enqueues a copy from the host.
    ///
    /// # Safety
    /// Until the copy ends, both ranges stay allocated and the host does not write to `from`.
    pub unsafe fn upload(&self, from: *const u8, to: DeviceAddress, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unless_empty(bytes, || unsafe {
            call!(self.context, cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.raw.0))
        })
    }

    /// Enqueues a copy to the host.
    ///
    /// # Safety
    /// Until the copy ends, both ranges stay allocated and the host does not touch `to`.
    pub unsafe fn download(&self, from: DeviceAddress, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unless_empty(bytes, || unsafe {
            call!(self.context, cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.raw.0))
        })
    }
}

/// An empty range may have a null address, and a graph has no node for an empty transfer.
fn unless_empty(bytes: usize, transfer: impl FnOnce() -> Result<()>) -> Result<()> {
    if bytes == 0 { Ok(()) } else { transfer() }
}

//! Shares streams and memory with other CUDA libraries.

use std::ffi::c_void;

use bytemuck::Pod;
use mircuda_sys as sys;

use super::Stream;
use crate::Result;
use crate::memory::{Allocation, DeviceBuffer, byte_size};

impl Stream {
    /// The driver's `CUstream`, on which another CUDA library may enqueue work. It is valid as long
    /// as this stream or a clone, and belongs to the GPU's primary context.
    ///
    /// [`capture`](Self::capture) does not record such work, so it refuses this call.
    pub fn raw_handle(&self) -> Result<*mut c_void> {
        Ok(self.uncaptured("lending the driver's stream")?.lend().as_ptr())
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Wraps device memory that another library allocated, and keeps its `owner` alive.
    ///
    /// Once every view and graph has let go of the memory, the host waits for the streams that used
    /// it, and drops `owner`. [`Stream::pointer`] goes the other way.
    ///
    /// # Safety
    ///
    /// As long as `owner` lives, `pointer` must address `len` aligned elements on the stream's GPU.
    /// The other library's work on them must be ordered with this one's, as it is on a
    /// [shared stream](Stream::raw_handle).
    pub unsafe fn from_raw_parts(
        stream: &Stream,
        pointer: *mut T,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let (address, bytes) = (pointer as sys::DeviceAddress, byte_size::<T>(len)?);
        Ok(Self::whole(Allocation::foreign(Box::new(owner), stream.queue(), address, bytes), len))
    }
}

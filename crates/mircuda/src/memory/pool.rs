use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::Pod;
use mircuda_sys as sys;

use super::{Allocation, DeviceBuffer, byte_size};
use crate::stream::refuse_in_capture;
use crate::{Context, Error, Result, Stream};

/// An allocator of device memory that keeps what is freed for reuse, until it is trimmed or
/// dropped. Clones share the pool, and its buffers keep it alive.
///
/// On a GPU [without pools](crate::DeviceInfo::has_memory_pools) it keeps nothing, and dropping a
/// buffer waits for its last use.
#[derive(Clone, Debug)]
pub struct MemoryPool(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: Option<sys::MemoryPool>,
    /// Frees the memory that several streams have used.
    reclaimer: sys::Stream,
    context: Context,
    used: AtomicUsize,
    peak: AtomicUsize,
}

impl MemoryPool {
    /// Creates an empty pool.
    pub fn new(context: &Context) -> Result<Self> {
        let raw = context.device().has_memory_pools.then(|| sys::MemoryPool::new(context.raw()));
        Ok(Self(Arc::new(Inner {
            raw: raw.transpose()?,
            reclaimer: sys::Stream::new(context.raw())?,
            context: context.clone(),
            used: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
        })))
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Allocates `len` zeroed elements, aligned to 256 bytes, without waiting. `len` may be zero.
    pub fn allocate<T: Pod>(&self, stream: &Stream, len: usize) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.uninitialized(stream, len)?;
        stream.zero(&mut buffer)?;
        Ok(buffer)
    }

    /// Allocates a copy of `values`, and waits for the stream.
    pub fn upload<T: Pod>(&self, stream: &Stream, values: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.uninitialized(stream, values.len())?;
        stream.write(values, &mut buffer)?;
        Ok(buffer)
    }

    /// Gives unused memory back to the device until about `bytes` are reserved.
    ///
    /// Synchronize the streams first: a dropped buffer is unused only once its work has ended.
    pub fn trim_to(&self, bytes: usize) -> Result<()> {
        refuse_in_capture("trimming a pool")?;
        self.0.reclaimer.synchronize()?;
        self.trim(bytes)
    }

    /// The bytes of the buffers that are alive.
    pub fn used_bytes(&self) -> usize {
        self.0.used.load(Ordering::Relaxed)
    }

    /// The most that [`used_bytes`](Self::used_bytes) has been.
    pub fn peak_bytes(&self) -> usize {
        self.0.peak.load(Ordering::Relaxed)
    }

    /// The bytes taken from the device, with those kept for reuse.
    pub fn reserved_bytes(&self) -> Result<usize> {
        Ok(self.0.raw.as_ref().map_or(Ok(self.used_bytes()), sys::MemoryPool::reserved_bytes)?)
    }

    fn uninitialized<T: Pod>(&self, stream: &Stream, len: usize) -> Result<DeviceBuffer<T>> {
        refuse_in_capture("allocating device memory")?;
        self.context().check_owns("stream", stream.context())?;
        Ok(DeviceBuffer::whole(Allocation::new(self, stream.queue(), byte_size::<T>(len)?)?, len))
    }

    pub(super) fn acquire(&self, stream: &sys::Stream, bytes: usize) -> Result<sys::DeviceAddress> {
        #[cfg(feature = "fault-injection")]
        if self.context().fails_allocation() {
            return self.out_of_memory(bytes);
        }
        // The driver would take all that is free before it gave up.
        if bytes > self.context().device().total_memory {
            return self.out_of_memory(bytes);
        }
        let allocated = match &self.0.raw {
            Some(pool) => pool.allocate(stream, bytes),
            None => self.context().raw().allocate(bytes),
        };
        let address = match allocated {
            Err(sys::Error::OutOfMemory { .. }) => return self.out_of_memory(bytes),
            address => address?,
        };
        let used = self.0.used.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.0.peak.fetch_max(used, Ordering::Relaxed);
        Ok(address)
    }

    /// # Safety
    /// The memory came from [`acquire`](Self::acquire), and `stream` follows every use of it.
    pub(super) unsafe fn release(
        &self,
        stream: &sys::Stream,
        address: sys::DeviceAddress,
        bytes: usize,
    ) -> Result<()> {
        self.0.used.fetch_sub(bytes, Ordering::Relaxed);
        if self.0.raw.is_some() {
            // SAFETY: the caller's promise.
            return Ok(unsafe { stream.free(address) }?);
        }
        stream.synchronize()?;
        // SAFETY: the memory came from the context, and its uses have just ended.
        Ok(unsafe { self.context().raw().free(address) }?)
    }

    pub(super) fn reclaimer(&self) -> &sys::Stream {
        &self.0.reclaimer
    }

    fn trim(&self, bytes: usize) -> Result<()> {
        Ok(self.0.raw.as_ref().map_or(Ok(()), |pool| pool.trim_to(bytes))?)
    }

    /// Trims first, so that a failed attempt holds nothing and the free bytes are the true ones.
    fn out_of_memory<T>(&self, needed: usize) -> Result<T> {
        self.trim(0)?;
        Err(Error::OutOfMemory { needed, free: self.context().free_memory()? })
    }
}

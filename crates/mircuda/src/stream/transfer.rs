//! Copies and fills.

use bytemuck::Pod;

use super::Stream;
use crate::error::check_length;
use crate::order::{Event, refuse_in_capture};
use crate::{DeviceBuffer, Error, PinnedBuffer, Result};

impl Stream {
    /// Copies a pinned buffer to a device buffer of the same length.
    pub fn copy_to_device<T: Pod>(
        &self,
        from: &mut PinnedBuffer<T>,
        to: &mut DeviceBuffer<T>,
    ) -> Result<()> {
        check_length("the destination", from.len(), to.len())?;
        self.copy_prefix_to_device(from, to, to.len())
    }

    /// Copies the first `len` elements of a pinned buffer to the start of a device buffer.
    pub fn copy_prefix_to_device<T: Pod>(
        &self,
        from: &mut PinnedBuffer<T>,
        to: &mut DeviceBuffer<T>,
        len: usize,
    ) -> Result<()> {
        let bytes = self.prefix_bytes(from, to, len)?;
        let (host, device) = (from.fenced().memory().as_ptr(), self.address(to)?);
        // SAFETY: both buffers hold `bytes`, and both know of this use.
        self.enqueue_using(from.fenced(), |raw| unsafe { raw.upload(host, device, bytes) })
    }

    /// Copies a device buffer to a pinned buffer of the same length.
    ///
    /// The event is there to poll, since [`PinnedBuffer::as_slice`] waits by itself. It stands for
    /// the pinned buffer's latest copy: under capture, for the graph's latest launch.
    pub fn copy_to_host<T: Pod>(
        &self,
        from: &DeviceBuffer<T>,
        to: &mut PinnedBuffer<T>,
    ) -> Result<Event> {
        check_length("the destination", from.len(), to.len())?;
        self.copy_prefix_to_host(from, to, from.len())
    }

    /// As [`copy_to_host`](Self::copy_to_host), for the first `len` elements of both buffers.
    pub fn copy_prefix_to_host<T: Pod>(
        &self,
        from: &DeviceBuffer<T>,
        to: &mut PinnedBuffer<T>,
        len: usize,
    ) -> Result<Event> {
        let bytes = self.prefix_bytes(to, from, len)?;
        let (device, host) = (self.address(from)?, to.fenced().memory().as_ptr());
        // SAFETY: both buffers hold `bytes`, and both know of this use.
        self.enqueue_using(to.fenced(), |raw| unsafe { raw.download(device, host, bytes) })?;
        Ok(to.fenced().last_use().clone())
    }

    /// Copies between two device buffers of the same length that do not overlap.
    pub fn copy<T: Pod>(&self, from: &DeviceBuffer<T>, to: &mut DeviceBuffer<T>) -> Result<()> {
        check_length("the destination", from.len(), to.len())?;
        if from.overlaps(to) {
            return Err(Error::invalid("copy", "the source and the destination overlap"));
        }
        let (source, destination) = (self.address(from)?, self.address(to)?);
        // SAFETY: the buffers are disjoint, have one size, and know of this use.
        self.enqueue(|raw| unsafe { raw.copy(source, destination, to.bytes()) })
    }

    /// Sets every byte of `buffer` to zero. Its next use on any other stream waits for this.
    pub fn zero<T: Pod>(&self, buffer: &mut DeviceBuffer<T>) -> Result<()> {
        let address = self.address(buffer)?;
        // SAFETY: the range is the buffer's, which knows of this use.
        self.enqueue(|raw| unsafe { raw.zero(address, buffer.bytes()) })?;
        if self.is_captured() { Ok(()) } else { buffer.allocation().initialized_on(&self.queue) }
    }

    /// Copies a slice to a device buffer of the same length, and waits.
    pub fn write<T: Pod>(&self, from: &[T], to: &mut DeviceBuffer<T>) -> Result<()> {
        refuse_in_capture("a blocking write")?;
        check_length("the destination", from.len(), to.len())?;
        let (address, raw) = (self.address(to)?, self.queue.raw());
        // SAFETY: both sides have this size, and stay borrowed until the copy has ended.
        unsafe { raw.upload(from.as_ptr().cast(), address, to.bytes()) }?;
        Ok(raw.synchronize()?)
    }

    /// Waits for the stream and copies `buffer` to the host, or returns the fault that a kernel
    /// raised.
    pub fn read<T: Pod>(&self, buffer: &DeviceBuffer<T>) -> Result<Vec<T>> {
        refuse_in_capture("a blocking read")?;
        let address = self.address(buffer)?;
        let mut values = bytemuck::zeroed_vec::<T>(buffer.len());
        // SAFETY: both sides have this size, and live until the copy has ended. Any bytes are a `T`.
        unsafe { self.queue.raw().download(address, values.as_mut_ptr().cast(), buffer.bytes()) }?;
        self.synchronize()?;
        Ok(values)
    }

    fn prefix_bytes<T: Pod>(
        &self,
        pinned: &PinnedBuffer<T>,
        device: &DeviceBuffer<T>,
        len: usize,
    ) -> Result<usize> {
        self.context().check_owns("pinned buffer", pinned.fenced().last_use().context())?;
        let shorter = pinned.len().min(device.len());
        if len > shorter {
            return Err(Error::OutOfBounds { start: 0, end: len, len: shorter });
        }
        Ok(len * size_of::<T>())
    }
}

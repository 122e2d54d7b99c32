//! Keeps a kernel that starts early from reading what an earlier one still writes.
//!
//! Each queue and each capture notes the memory that its kernels were given to write. When a kernel
//! is to read such memory early, the next launch is held back until all earlier kernels have ended.

use std::ops::Range;

use bytemuck::Pod;
use mircuda_sys as sys;

use super::Stream;
use crate::{DeviceBuffer, Result};

/// The addresses of one allocation that kernels may still be writing, with any between them.
#[derive(Debug, Default)]
pub(crate) struct Written(Option<Range<sys::DeviceAddress>>);

impl Written {
    pub(crate) fn add(&mut self, range: Range<sys::DeviceAddress>) {
        let Range { start, end } = self.0.take().unwrap_or(range.clone());
        self.0 = Some(start.min(range.start)..end.max(range.end));
    }

    /// Whether any lie in `range`. If so they are forgotten, since the caller then waits for all.
    pub(crate) fn take(&mut self, range: &Range<sys::DeviceAddress>) -> bool {
        self.0.take_if(|written| written.start < range.end && range.start < written.end).is_some()
    }
}

impl Stream {
    /// As [`pointer`](Self::pointer), for a buffer that the kernel writes.
    pub fn pointer_mut<T: Pod>(&self, buffer: &mut DeviceBuffer<T>) -> Result<*mut T> {
        let (address, allocation) = (self.address(buffer)?, buffer.allocation());
        if !self.record_in_graph(|graph| graph.written(allocation).add(buffer.addresses())) {
            allocation.with_written(&self.queue, |written| written.add(buffer.addresses()));
        }
        Ok(address as *mut T)
    }

    /// As [`pointer`](Self::pointer), for a buffer such as a weight, which a kernel reads
    /// [while the one before it still runs](crate::TypedKernel::with_dependent_launch).
    ///
    /// If an earlier kernel may be writing the buffer, the next launch waits for it instead. Once the
    /// stream has been [lent](Self::raw_handle), that is so for every such launch outside a graph.
    pub fn early_pointer<T: Pod>(&self, buffer: &DeviceBuffer<T>) -> Result<*const T> {
        let (pointer, allocation) = (self.pointer(buffer)?, buffer.allocation());
        let range = buffer.addresses();
        if !self.record_in_graph(|graph| graph.holds_next |= graph.written(allocation).take(&range))
        {
            allocation.with_written(&self.queue, |written| {
                if written.take(&range) || self.queue.is_lent() {
                    *self.queue.holds_next() = true;
                }
            });
        }
        Ok(pointer)
    }

    /// Gives `launch` the driver's stream, and whether the kernel may start early.
    pub(crate) fn enqueue_kernel(
        &self,
        launch: impl FnOnce(&sys::Stream, bool) -> sys::Result<()>,
    ) -> Result<()> {
        let mut is_held = false;
        if self.record_in_graph(|graph| is_held = graph.holds_next) {
            self.enqueue(|raw| launch(raw, !is_held))?;
            self.record_in_graph(|graph| graph.holds_next = false);
            return Ok(());
        }
        // The lock keeps another thread's kernel from going ahead of the one that is held back.
        let mut holds_next = self.queue.holds_next();
        launch(self.queue.raw(), !*holds_next)?;
        *holds_next = false;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_read_of_written_memory_waits_and_only_once() {
        let mut written = Written::default();
        assert!(!written.take(&(0..100)));
        written.add(40..50);
        written.add(20..30);
        assert!(!written.take(&(0..20)) && !written.take(&(50..60)));
        assert!(written.take(&(49..60)));
        assert!(!written.take(&(20..50)));
    }
}

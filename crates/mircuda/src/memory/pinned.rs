use std::marker::PhantomData;
use std::slice;
use std::sync::Arc;

use bytemuck::Pod;
use mircuda_sys as sys;

use super::byte_size;
use crate::error::check_length;
use crate::order::{Fenced, refuse_in_capture};
use crate::{Context, Error, Result};

/// Page-locked host memory, which a stream copies to and from without blocking the host.
///
/// Host access and dropping wait for the copy in flight, or for the last launch of a graph that
/// copies it. So a loop that enqueues one step while it reads another takes two in turn.
///
/// While a graph that copies it lives, it lends no slice, since a launch could change or read the
/// memory under the borrow. Use [`copy_from_slice`](Self::copy_from_slice) and
/// [`to_vec`](Self::to_vec) then.
#[derive(Debug)]
pub struct PinnedBuffer<T> {
    fenced: Arc<Fenced<sys::HostMemory>>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    /// Allocates `len` zeroed elements. Pinning is slow, so keep the buffer and reuse it.
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 256, "pinned memory is aligned to 256 bytes") };
        refuse_in_capture("allocating pinned memory")?;
        let needed = byte_size::<T>(len)?;
        #[cfg(feature = "fault-injection")]
        if context.fails_allocation() {
            return Err(Error::OutOfPinnedMemory { needed });
        }
        let memory = sys::HostMemory::new(context.raw(), needed).map_err(|error| match error {
            sys::Error::OutOfMemory { .. } => Error::OutOfPinnedMemory { needed },
            error => error.into(),
        })?;
        Ok(Self { fenced: Arc::new(Fenced::new(context, memory)?), len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Waits for the copy in flight and lends the elements. As a read-back, it returns any fault
    /// that a kernel raised.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.refuse_in_graph()?;
        self.fenced.last_use().synchronize()?;
        // SAFETY: the memory holds `len` initialized elements, and the device is done with them.
        // With no graph, a new copy needs the buffer borrowed mutably.
        Ok(unsafe { slice::from_raw_parts(self.fenced.memory().as_ptr().cast(), self.len) })
    }

    /// Waits for the copy in flight and lends the elements for writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.refuse_in_graph()?;
        self.fenced.last_use().wait()?;
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        Ok(unsafe { slice::from_raw_parts_mut(self.fenced.memory().as_ptr().cast(), self.len) })
    }

    /// Waits for the copy in flight and fills the buffer from a slice of the same length.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        check_length("the slice", self.len, values.len())?;
        let target = self.fenced.memory().as_ptr().cast::<T>();
        // SAFETY: both hold `len` elements, no slice is lent, and the device keeps away meanwhile.
        self.fenced.while_idle(|| unsafe { target.copy_from(values.as_ptr(), self.len) })
    }

    /// Waits for the copy in flight and copies the elements. As a read-back, it returns any fault
    /// that a kernel raised.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let source = self.fenced.memory().as_ptr().cast::<T>();
        // SAFETY: the memory holds `len` initialized elements, and the device keeps away meanwhile.
        let copy = || unsafe { slice::from_raw_parts(source, self.len) }.to_vec();
        let values = self.fenced.while_idle(copy)?;
        self.fenced.last_use().context().take_fault()?;
        Ok(values)
    }

    /// Only graphs share the memory.
    fn refuse_in_graph(&self) -> Result<()> {
        refuse_in_capture("touching pinned memory")?;
        if Arc::strong_count(&self.fenced) > 1 {
            let reason = "a graph copies this pinned buffer; use copy_from_slice or to_vec";
            return Err(Error::invalid("borrow", reason));
        }
        Ok(())
    }

    pub(crate) fn fenced(&self) -> &Arc<Fenced<sys::HostMemory>> {
        &self.fenced
    }
}

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use mircuda_sys as sys;

use super::Allocation;
use crate::{Error, Result};

/// Elements in device memory: an allocation of a [`MemoryPool`](crate::MemoryPool), or a view of
/// part of one.
///
/// The memory is freed once every view and graph has let go of it, after its last use on any stream.
pub struct DeviceBuffer<T> {
    allocation: Arc<Allocation>,
    address: sys::DeviceAddress,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> DeviceBuffer<T> {
    pub(crate) fn whole(allocation: Allocation, len: usize) -> Self {
        let address = allocation.address();
        Self { allocation: Arc::new(allocation), address, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The elements of `range`, as a buffer that shares this one's memory.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.len)?;
        Ok(self.alias(range.start * size_of::<T>(), range.len()))
    }

    /// The same bytes as elements of another type, whose size and alignment they must suit.
    pub fn cast<U: Pod>(&self) -> Result<DeviceBuffer<U>> {
        Ok(self.alias(0, cast_len::<U>(self.address, self.bytes())?))
    }

    /// Whether its address is a multiple of `bytes`.
    pub fn is_aligned_to(&self, bytes: usize) -> bool {
        self.address.is_multiple_of(bytes as u64)
    }

    /// Whether it has a byte in common with `other`.
    pub fn overlaps<U: Pod>(&self, other: &DeviceBuffer<U>) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }

    pub(crate) fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    pub(crate) fn address(&self) -> sys::DeviceAddress {
        self.address
    }

    pub(crate) fn addresses(&self) -> Range<sys::DeviceAddress> {
        self.address..self.end()
    }

    fn end(&self) -> sys::DeviceAddress {
        self.address + self.bytes() as u64
    }

    fn alias<U>(&self, offset: usize, len: usize) -> DeviceBuffer<U> {
        let address = self.address + offset as u64;
        DeviceBuffer { allocation: self.allocation.clone(), address, len, element: PhantomData }
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "DeviceBuffer([{}; {}] at {:#x})",
            type_name::<T>(),
            self.len,
            self.address
        )
    }
}

fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len {
        Ok(start..end)
    } else {
        Err(Error::OutOfBounds { start, end, len })
    }
}

fn cast_len<U>(address: sys::DeviceAddress, bytes: usize) -> Result<usize> {
    let (name, size, alignment) = (type_name::<U>(), size_of::<U>(), align_of::<U>());
    if bytes.checked_rem(size) != Some(0) {
        return Err(Error::invalid("cast", format!("{bytes} bytes are no whole number of {name}")));
    }
    if !address.is_multiple_of(alignment as u64) {
        let reason = format!("the view is not aligned to the {alignment} bytes of {name}");
        return Err(Error::invalid("cast", reason));
    }
    Ok(bytes / size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_stays_inside_its_buffer() {
        assert_eq!(resolve(.., 8), Ok(0..8));
        assert_eq!(resolve(2..=7, 8), Ok(2..8));
        assert_eq!(resolve(8.., 8), Ok(8..8));
        assert_eq!(resolve(2..9, 8), Err(Error::OutOfBounds { start: 2, end: 9, len: 8 }));
        assert!(resolve(9.., 8).is_err());
        assert!(resolve(..=usize::MAX, 8).is_err());
    }

    #[test]
    fn a_cast_needs_whole_aligned_elements() {
        assert_eq!(cast_len::<u32>(256, 12), Ok(3));
        assert!(cast_len::<u32>(256, 10).is_err());
        assert!(cast_len::<u32>(258, 12).is_err());
        assert!(cast_len::<()>(256, 0).is_err());
    }
}

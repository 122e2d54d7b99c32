//! Device memory and pinned host memory.

mod allocation;
mod budget;
mod buffer;
mod heap;
mod pinned;

pub(crate) use self::allocation::Allocation;
pub use self::buffer::DeviceBuffer;
pub(crate) use self::heap::Heap;
pub use self::pinned::PinnedBuffer;
use crate::{Error, Result};

/// The bytes of `len` elements.
pub(crate) fn byte_size<T>(len: usize) -> Result<usize> {
    let size = size_of::<T>();
    len.checked_mul(size).filter(|&bytes| isize::try_from(bytes).is_ok()).ok_or_else(|| {
        Error::invalid("length", format!("{len} elements of {size} bytes overflow an address"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_that_overflows_is_refused() {
        assert_eq!(byte_size::<u32>(3), Ok(12));
        assert!(byte_size::<u32>(usize::MAX / 2).is_err());
        assert!(byte_size::<u8>(usize::MAX).is_err());
    }
}

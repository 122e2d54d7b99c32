//! What the embedded kernels need of a driver.

use mircuda_sys::Version;

/// The CUDA release that the embedded kernels are compiled with, which the driver must support.
pub const REQUIRED_CUDA: Version = Version::new(13, 0);
/// The first driver that supports [`REQUIRED_CUDA`].
pub(crate) const OLDEST_DRIVER: u32 = 580;

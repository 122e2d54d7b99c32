//! How much memory a GPU can still be given.

use sysinfo::System;

use crate::{Context, Result};

/// The most that is left to the host where it shares its memory with the GPU.
const MAX_HOST_RESERVE: usize = 8 << 30;

impl Context {
    /// The bytes of device memory that can be allocated. What a pool keeps for reuse is not free.
    ///
    /// Where the GPU [shares the host's memory](crate::DeviceInfo::is_integrated), that includes the
    /// page cache, but not a reserve for the host: an eighth of all memory, up to 8 GiB.
    pub fn free_memory(&self) -> Result<usize> {
        if !self.device().is_integrated {
            return Ok(self.raw().free_memory()?);
        }
        // The driver's figure counts the page cache as used, although the kernel gives it up.
        let mut host = System::new();
        host.refresh_memory();
        Ok(beyond_reserve(host.available_memory() as usize, self.device().total_memory))
    }
}

fn beyond_reserve(available: usize, total: usize) -> usize {
    available.saturating_sub((total / 8).min(MAX_HOST_RESERVE)).min(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_shares_its_memory_keeps_a_reserve() {
        assert_eq!(beyond_reserve(115 << 30, 120 << 30), 107 << 30);
        assert_eq!(beyond_reserve(6 << 30, 8 << 30), 5 << 30);
        assert_eq!(beyond_reserve(1 << 30, 120 << 30), 0);
    }
}

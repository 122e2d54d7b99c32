//! The word through which kernels report an index out of range.

use std::sync::atomic::{AtomicU64, Ordering};

use mircuda_sys as sys;

use crate::{Error, FaultKind, Result};

/// It lives in mapped host memory, so the host checks it with a plain load.
#[derive(Debug)]
pub(crate) struct FaultFlag {
    memory: sys::HostMemory,
    address: sys::DeviceAddress,
    /// Follows every dropped stream, whose kernels may still store to the flag.
    stragglers: sys::Stream,
}

impl FaultFlag {
    pub(crate) fn new(context: &'static sys::Context) -> Result<Self> {
        let memory = sys::HostMemory::new(context, size_of::<u64>())?;
        let stragglers = sys::Stream::new(context)?;
        Ok(Self { address: memory.device_address()?, memory, stragglers })
    }

    pub(crate) fn device_pointer(&self) -> *mut u64 {
        self.address as *mut u64
    }

    pub(crate) fn outlive(&self, stream: &sys::Stream) {
        // This fails only on a poisoned device, which runs no kernel.
        let _ = self.stragglers.follow(stream);
    }

    /// Returns the fault, if one was raised, and clears it.
    pub(crate) fn take(&self) -> Result<()> {
        // SAFETY: the memory is a live, aligned word, which the host touches only here.
        let word = unsafe { AtomicU64::from_ptr(self.memory.as_ptr().cast()) };
        // A swap is not atomic against the device, so a clear flag is never written to.
        match word.load(Ordering::Acquire) {
            0 => Ok(()),
            _ => decode(word.swap(0, Ordering::AcqRel)),
        }
    }
}

impl Drop for FaultFlag {
    fn drop(&mut self) {
        let _ = self.stragglers.synchronize();
    }
}

fn decode(word: u64) -> Result<()> {
    let kind = match (word >> 32) as u32 {
        _ if word == 0 => return Ok(()),
        1 => FaultKind::Token,
        2 => FaultKind::Page,
        3 => FaultKind::Expert,
        0xffff_fffe => FaultKind::Overflow,
        0xffff_ffff => FaultKind::Replay,
        other => FaultKind::Other(other),
    };
    Err(Error::Fault { kind, index: word as u32 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_names_its_kind_and_index() {
        assert_eq!(decode(0), Ok(()));
        for (kind, name) in [(1, "token"), (2, "page"), (3, "expert"), (9, "(kind 9) index")] {
            let message = decode(kind << 32 | 4_000_000_000).unwrap_err().to_string();
            assert_eq!(message, format!("a kernel met {name} 4000000000, which is out of range"));
        }
    }
}

/// The result of a call into a CUDA library.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call into a CUDA library failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library is not installed, or lacks a function.
    #[error("{library} cannot be loaded: {reason}")]
    Missing {
        /// The library's name.
        library: &'static str,
        /// What the dynamic loader said.
        reason: String,
    },
    /// The device or the host has too little memory.
    #[error("{function} ran out of memory")]
    OutOfMemory {
        /// The C function.
        function: &'static str,
    },
    /// A function returned an error code, and the device is still usable.
    #[error("{function} failed with code {code}: {description}")]
    Call {
        /// The C function.
        function: &'static str,
        /// Its return code.
        code: u32,
        /// The library's words for the code, then its log if it wrote one.
        description: String,
    },
    /// The driver reported a sticky error, now or earlier: this process can no longer use the device.
    #[error("the GPU is unusable until the process restarts: {description} (code {code})")]
    Poisoned {
        /// The first sticky code.
        code: u32,
        /// The driver's words for it.
        description: String,
    },
}

impl Error {
    /// Adds a compiler's log to the description of a failed call.
    pub(crate) fn with_log(mut self, log: &[u8]) -> Self {
        let log = String::from_utf8_lossy(log.split(|&byte| byte == 0).next().unwrap_or(log));
        if let Self::Call { description, .. } = &mut self
            && !log.trim().is_empty()
        {
            *description = format!("{description}: {}", log.trim());
        }
        self
    }
}

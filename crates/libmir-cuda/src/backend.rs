use mircuda::{Compiler, Context, KernelPath, MemoryPool, Stream};

use crate::error::Result;
use crate::scratch::Scratches;

/// One GPU, with the stream on which everything prepared from it runs. Clones share all of it.
#[derive(Clone, Debug)]
pub struct CudaBackend {
    stream: Stream,
    pool: MemoryPool,
    compiler: Compiler,
    scratches: Scratches,
}

impl CudaBackend {
    /// Opens GPU `ordinal`, with the fastest kernels that it can run.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_kernels(ordinal, KernelPath::Tuned)
    }

    /// Opens GPU `ordinal`. [`KernelPath::Portable`] forces the kernels that every GPU can run.
    pub fn with_kernels(ordinal: usize, path: KernelPath) -> Result<Self> {
        Self::in_context(&Context::with_kernels(ordinal, path)?)
    }

    /// Starts a stream and a pool of its own on a GPU that is open.
    pub fn in_context(context: &Context) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(context)?,
            pool: MemoryPool::new(context)?,
            compiler: Compiler::new(context)?,
            scratches: Scratches::default(),
        })
    }

    /// The device.
    pub fn context(&self) -> &Context {
        self.stream.context()
    }

    /// The stream of all prepared operations and sessions.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The pool of all their memory.
    pub fn pool(&self) -> &MemoryPool {
        &self.pool
    }

    /// The loader of their kernels.
    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// Waits for the stream, and returns any fault that a kernel raised.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    /// Gives freed memory back to the driver, until the pool holds `retain_bytes` or all of it is
    /// in use.
    pub fn trim_memory_pool(&self, retain_bytes: usize) -> Result<()> {
        Ok(self.pool.trim_to(retain_bytes)?)
    }

    /// The bytes a second of a kernel that only reads `bytes`: the ceiling of decode speed.
    pub fn read_bandwidth(&self, bytes: usize) -> Result<f64> {
        Ok(mircuda_ops::read_bandwidth(&self.compiler, &self.pool, &self.stream, bytes)?)
    }

    pub(crate) fn scratches(&self) -> &Scratches {
        &self.scratches
    }

    /// The device's free memory, and what the pool keeps for reuse.
    pub fn free_bytes(&self) -> Result<usize> {
        let reusable = self.pool.reserved_bytes()?.saturating_sub(self.pool.used_bytes());
        Ok(self.context().free_memory()? + reusable)
    }

    /// How many of the `pages` that fit in free memory a session may take: all, or half where the GPU shares
    /// the host's memory.
    pub fn own_share(&self, pages: usize) -> usize {
        if self.context().device().is_integrated { pages.div_ceil(2) } else { pages }
    }

    /// Refuses a job of many allocations before its first, so that the error names its whole size.
    pub(crate) fn check_room(&self, needed: usize) -> Result<()> {
        let free = self.free_bytes()?;
        if needed > free {
            return Err(mircuda::Error::OutOfMemory { needed, free }.into());
        }
        Ok(())
    }
}

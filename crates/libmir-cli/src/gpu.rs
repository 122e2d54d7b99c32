//! Measurements of a GPU.

use anyhow::Result;
use libmir_cuda::CudaBackend;

/// The bytes that the driver does not count as free: the pool, the context, code, graphs, and any
/// other process on the GPU.
pub fn used_memory(gpu: &CudaBackend) -> Result<usize> {
    let context = gpu.context();
    Ok(context.device().total_memory.saturating_sub(context.free_memory()?))
}

/// Bytes a second of a kernel that reads up to `bytes`, as far as memory is free.
pub fn read_bandwidth(gpu: &CudaBackend, bytes: usize) -> Result<f64> {
    const GRAIN: usize = 1 << 20;
    let room = gpu.context().free_memory()? / 2 / GRAIN * GRAIN;
    Ok(gpu.read_bandwidth(bytes.min(room.max(GRAIN)))?)
}

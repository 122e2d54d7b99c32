//! All that `mir` asks of the CUDA back end.

use std::fmt::Display;

use anyhow::{Context, Result};
use libmir_cuda::mircuda::{self, KernelPath};
use libmir_cuda::{CudaBackend, CudaModel, KernelProfile};
pub use libmir_cuda::{CudaModel as Model, CudaModelSession as Session, Error};
use libmir_models::{Checkpoint, DecoderSpec};
use libmir_runtime::backend::Step;

use crate::session::KernelRun;

/// An open GPU.
#[derive(Clone)]
pub struct Gpu(CudaBackend);

/// Device memory in bytes.
pub struct MemoryUse {
    /// The most that the pool has had allocated at once.
    pub pool_peak: usize,
    /// What the driver does not count as free: the pool, the context, code, graphs, and any other
    /// process on the GPU.
    pub driver: usize,
}

impl Gpu {
    pub fn open(ordinal: usize, portable_kernels: bool) -> Result<Self> {
        let path = if portable_kernels { KernelPath::Portable } else { KernelPath::Tuned };
        Ok(Self(CudaBackend::with_kernels(ordinal, path)?))
    }

    pub fn name(&self) -> &str {
        &self.0.context().device().name
    }

    pub fn kernels(&self) -> &'static str {
        self.0.context().kernel_path().name()
    }

    pub fn load(&self, checkpoint: &Checkpoint, progress: impl FnMut(u64, u64)) -> Result<Model> {
        Ok(CudaModel::load(&self.0, checkpoint, progress)?)
    }

    pub fn memory_use(&self) -> Result<MemoryUse> {
        let context = self.0.context();
        let driver = context.device().total_memory.saturating_sub(context.free_memory()?);
        Ok(MemoryUse { pool_peak: self.0.pool().peak_bytes(), driver })
    }

    /// Bytes a second of a kernel that reads up to `bytes`, as far as memory is free.
    pub fn read_bandwidth(&self, bytes: usize) -> Result<f64> {
        const GRAIN: usize = 1 << 20;
        let room = self.0.context().free_memory()? / 2 / GRAIN * GRAIN;
        Ok(self.0.read_bandwidth(bytes.min(room.max(GRAIN)))?)
    }
}

/// Refuses a decoder that the kernels cannot run. It needs no GPU.
pub fn check(spec: &DecoderSpec) -> Result<()> {
    Ok(CudaModel::check(spec)?)
}

/// Fails unless kernels can be traced.
pub fn check_profiler() -> Result<()> {
    let found = mircuda::cupti_version().map(drop);
    found.context("--profile needs CUPTI, whose folder must be in LD_LIBRARY_PATH")
}

pub fn profile(session: &mut Session, step: &Step) -> Result<Vec<KernelRun>> {
    let run = |KernelProfile { operation, kernel, start, end, bytes, .. }| KernelRun {
        operation,
        kernel,
        start,
        end,
        bytes,
    };
    Ok(session.profile(step)?.into_iter().map(run).collect())
}

/// The newest CUDA release that the driver runs.
pub fn driver() -> Result<impl Display> {
    Ok(mircuda::driver_version()?)
}

/// A line for each GPU.
pub fn describe_gpus() -> Result<Vec<String>> {
    let describe = |gpu: mircuda::DeviceInfo| {
        let (major, minor) = gpu.compute_capability;
        let memory = indicatif::DecimalBytes(gpu.total_memory as u64);
        let (name, multiprocessors) = (gpu.name, gpu.multiprocessors);
        format!("{name}, compute capability {major}.{minor}, {multiprocessors} SMs, {memory}")
    };
    Ok(mircuda::devices()?.into_iter().map(describe).collect())
}

/// The optional libraries, each with its release if it can be loaded.
pub fn optional_libraries() -> [(&'static str, Option<impl Display>); 3] {
    [
        ("cuBLASLt", mircuda::cublaslt_version().ok()),
        ("NVRTC", mircuda::nvrtc_version().ok()),
        ("CUPTI", mircuda::cupti_version().ok()),
    ]
}

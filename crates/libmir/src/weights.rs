use std::time::{Duration, Instant};

use libmir_cuda::{CudaModel, CudaModelSession};
use libmir_models::Checkpoint;
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::SessionOptions;

use crate::device::Device;
use crate::error::Result;
use crate::session::Session;

/// A checkpoint on a device, without its tokenizer. Clones, and all sessions, share it.
#[derive(Clone, Debug)]
pub struct Weights {
    checkpoint: Checkpoint,
    device: Device,
    model: Loaded,
    load_time: Duration,
}

#[derive(Clone, Debug)]
enum Loaded {
    Gpu(CudaModel),
    Cpu(ReferenceModel),
}

impl Weights {
    /// Copies a checkpoint to a GPU. The CPU copies nothing, and reads the files as it runs.
    /// `progress` is told the work done and its total, in any unit.
    pub fn load(
        device: &Device,
        checkpoint: &Checkpoint,
        progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let started = Instant::now();
        let model = match device.gpu() {
            Some(gpu) => Loaded::Gpu(CudaModel::load(gpu, checkpoint, progress)?),
            None => Loaded::Cpu(ReferenceModel::load(checkpoint, progress)?),
        };
        Ok(Self {
            checkpoint: checkpoint.clone(),
            device: device.clone(),
            model,
            load_time: started.elapsed(),
        })
    }

    /// What was loaded.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Where they are.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The GPU's model, for what only that can do.
    pub fn gpu(&self) -> Option<&CudaModel> {
        match &self.model {
            Loaded::Gpu(model) => Some(model),
            Loaded::Cpu(_) => None,
        }
    }

    /// How long the copy took, where there was one.
    pub fn copy_time(&self) -> Option<Duration> {
        self.gpu().map(|_| self.load_time)
    }

    /// Allocates a KV pool of exactly these sizes.
    pub fn session(&self, options: SessionOptions) -> Result<Session> {
        Ok(match &self.model {
            Loaded::Gpu(model) => Session::Gpu(CudaModelSession::new(model, options)?.into()),
            Loaded::Cpu(model) => Session::Cpu(ReferenceSession::new(model, options)?.into()),
        })
    }
}

//! A decoder's weights on the device, fused as its kernels want them.

mod layer;
mod loader;
mod lower;
mod projection;
mod tower;

use std::sync::Arc;

pub(crate) use layer::{Branch, Entrance, FeedForward, Layer, Merge, OutputNorm, Routed};
use libmir_models::{Checkpoint, DecoderSpec};
use loader::Loader;
use mircuda_ops::{NormWeight, Weight};
pub(crate) use projection::Projection;
pub(crate) use tower::Tower;

use crate::{CudaBackend, Result};

/// A model's weights on one GPU. Clones, and all sessions, share them.
#[derive(Clone, Debug)]
pub struct CudaModel {
    backend: CudaBackend,
    weights: Arc<Weights>,
    tower: Option<Arc<Tower>>,
}

#[derive(Debug)]
pub(crate) struct Weights {
    pub spec: DecoderSpec,
    pub embedding: Arc<Weight>,
    pub layers: Vec<Layer>,
    pub final_norm: NormWeight,
    pub head: Projection,
    bytes: usize,
}

impl CudaModel {
    /// Copies a checkpoint to the device, a few megabytes at a time. Quantized weights stay packed.
    /// `progress` is told the work done and its total, in any unit.
    ///
    /// A checkpoint [with vision](Checkpoint::with_vision) brings its tower, and sessions then take
    /// images. A model that cannot fit is refused before anything is copied.
    pub fn load(
        backend: &CudaBackend,
        checkpoint: &Checkpoint,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        Self::check(checkpoint.spec())?;
        let mut loader = Loader::new(backend, checkpoint, Some(checkpoint.spec()), &mut progress)?;
        let tower = checkpoint.vision().map(|spec| Tower::lower(&mut loader, spec)).transpose()?;
        let weights = lower::decoder(&mut loader, checkpoint.spec())?;
        // The loader only enqueues its copies.
        backend.synchronize()?;
        Ok(Self {
            backend: backend.clone(),
            weights: Arc::new(weights),
            tower: tower.map(Arc::new),
        })
    }

    /// Refuses a decoder that the kernels cannot run. It needs no GPU.
    pub fn check(spec: &DecoderSpec) -> Result<()> {
        spec.layers.iter().try_for_each(lower::check)
    }

    /// The GPU that holds it.
    pub fn backend(&self) -> &CudaBackend {
        &self.backend
    }

    /// What it computes.
    pub fn spec(&self) -> &DecoderSpec {
        &self.weights.spec
    }

    /// The device memory of its weights.
    pub fn device_bytes(&self) -> usize {
        self.weights.bytes
    }

    pub(crate) fn tower(&self) -> Option<&Arc<Tower>> {
        self.tower.as_ref()
    }

    pub(crate) fn weights(&self) -> &Weights {
        &self.weights
    }
}

//! A decoder's weights on the device, fused as its plan says.

mod layer;
mod loader;
mod lower;
mod projection;
mod tower;

use std::sync::Arc;

pub(crate) use layer::{Branch, Entrance, Layer, Mixing, OutputNorm, Routed};
use libmir_models::{Checkpoint, DecoderSpec, KvBounds, LayerInputsSpec};
use libmir_runtime::SessionOptions;
use loader::Loader;
use mircuda_ops::{NormWeight, Weight};
pub(crate) use projection::Projection;
pub(crate) use tower::{Merging, PlainLayer, Tower};

use crate::backend::CudaBackend;
use crate::error::Result;
use crate::plan::{CudaPlan, Footprint};

/// A model's weights on one GPU. Clones, and all sessions, share them.
#[derive(Clone, Debug)]
pub struct CudaModel {
    backend: CudaBackend,
    weights: Arc<Weights>,
    tower: Option<Arc<Tower>>,
}

#[derive(Debug)]
pub(crate) struct Weights {
    pub footprint: Footprint,
    pub embedding: Arc<Weight>,
    pub embedding_norm: Option<NormWeight>,
    pub layer_inputs: Option<LayerInputs>,
    pub layers: Vec<Layer>,
    /// One for each layer.
    pub kv_bounds: Vec<Option<KvBounds>>,
    pub final_norm: NormWeight,
    pub head: Projection,
}

/// What makes each layer's own input.
#[derive(Debug)]
pub(crate) struct LayerInputs {
    pub spec: LayerInputsSpec,
    pub table: Weight,
    pub projection: Projection,
    pub norm: NormWeight,
}

impl CudaModel {
    /// Copies a checkpoint to the device, a few megabytes at a time. Quantized weights stay packed.
    /// `progress` is told the work done and its total, in any unit.
    ///
    /// A checkpoint [with vision](Checkpoint::with_vision) brings its tower, and sessions then take
    /// images. A model that has no [plan](CudaPlan), or cannot fit, is refused before anything is copied.
    pub fn load(
        backend: &CudaBackend,
        checkpoint: &Checkpoint,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let (spec, plan) = (checkpoint.spec(), CudaPlan::new(checkpoint)?);
        backend.check_room(plan.weight_bytes())?;
        let kv_bounds = (0..spec.layers.len()).map(|layer| checkpoint.kv_bounds(layer));
        let kv_bounds = kv_bounds.collect::<Result<_, _>>()?;
        let parameters =
            spec.parameter_count() + checkpoint.vision().map_or(0, |it| it.parameter_count());
        let loader = &mut Loader::new(backend, checkpoint, parameters, &mut progress);

        let tower = plan.tower.as_ref().map(|tower| Tower::lower(loader, tower)).transpose()?;
        let embedding = Arc::new(loader.weight(&plan.embedding)?);
        let embedding_norm = loader.optional_norm(spec.embedding_norm.as_ref())?;
        let layer_inputs = plan.layer_inputs.as_ref().zip(spec.layer_inputs.clone());
        let layer_inputs = layer_inputs.map(|((table, projection), spec)| {
            let (table, projection) = (loader.weight(table)?, loader.projection(projection)?);
            Result::<_>::Ok(LayerInputs { table, projection, norm: loader.norm(&spec.norm)?, spec })
        });
        let layer_inputs = layer_inputs.transpose()?;
        let layers = lower::layers(loader, &plan.layers)?;
        let head = plan.head.0.as_ref().map(|head| loader.weight(head)).transpose()?;
        let head = loader.single(head.map_or_else(|| embedding.clone(), Arc::new), plan.head.1)?;
        let (footprint, final_norm) = (plan.footprint, loader.norm(&spec.final_norm)?);
        let weights = Weights {
            footprint,
            embedding,
            embedding_norm,
            layer_inputs,
            layers,
            kv_bounds,
            final_norm,
            head,
        };
        // The loader only enqueues its copies.
        backend.synchronize()?;
        Ok(Self { backend: backend.clone(), weights: weights.into(), tower: tower.map(Arc::new) })
    }

    /// The GPU that holds it.
    pub fn backend(&self) -> &CudaBackend {
        &self.backend
    }

    /// What it computes.
    pub fn spec(&self) -> &DecoderSpec {
        &self.footprint().spec
    }

    /// The device memory of its weights.
    pub fn device_bytes(&self) -> usize {
        self.footprint().weight_bytes
    }

    /// The device memory of one whole KV page, with its token ids. The page count of `options` plays no
    /// part.
    pub fn page_bytes(&self, options: &SessionOptions) -> Result<usize> {
        Ok(self.footprint().session(&options.with_page_count(1))?.page_bytes())
    }

    /// The most pages that a session with these options could have now: those that fit in free
    /// memory beside its scratch and a reserve of 512 MiB. Fails if not even one does.
    ///
    /// Where the GPU shares the host's memory, it is half of those, which leaves the rest to the host.
    pub fn fitting_pages(&self, options: &SessionOptions) -> Result<usize> {
        let pages = self.footprint().fitting_pages(options, self.backend.free_bytes()?)?;
        Ok(if self.backend.context().device().is_integrated { pages.div_ceil(2) } else { pages })
    }

    pub(crate) fn footprint(&self) -> &Footprint {
        &self.weights.footprint
    }

    pub(crate) fn tower(&self) -> Option<&Arc<Tower>> {
        self.tower.as_ref()
    }

    pub(crate) fn weights(&self) -> &Weights {
        &self.weights
    }
}

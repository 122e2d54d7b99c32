//! A decoder's weights on the device, fused as its plan says.

mod compaction;
mod drafting;
mod layer;
mod loader;
mod lower;
mod projection;
mod tower;
mod updates;
mod weights;

use std::sync::Arc;

use compaction::Compaction;
pub(crate) use drafting::{ConvolutionWeights, Drafting};
pub(crate) use layer::{Branch, Entrance, Layer, Mixing, OutputNorm, Routed};
use libmir_models::{Checkpoint, DecoderSpec, DrafterNeeds, MatrixSpec};
use libmir_runtime::SessionOptions;
use libmir_runtime::backend::{SharedWeights, WeightUpdate, WeightUser};
use loader::Loader;
pub(crate) use projection::{Adaptation, Product, Projection};
pub(crate) use tower::{Merging, PlainLayer, Tower};
use updates::Destinations;
pub(crate) use weights::{LayerInputs, Weights};

use crate::backend::CudaBackend;
use crate::error::{Error, Result};
use crate::plan::{CudaPlan, Footprint};

/// A model's weights on one GPU. Clones, and all sessions, share them.
#[derive(Clone, Debug)]
pub struct CudaModel {
    backend: CudaBackend,
    footprint: Arc<Footprint>,
    weights: Arc<Weights>,
    drafter: Option<Arc<Weights>>,
    tower: Option<Arc<Tower>>,
    compaction: Arc<Compaction>,
    /// Present if it is updatable.
    destinations: Option<Arc<SharedWeights<Destinations>>>,
}

impl CudaModel {
    /// Copies a checkpoint to the device, a few megabytes at a time. Quantized weights stay packed,
    /// and a BF16 head is [packed with no loss](mircuda_ops::Weight::compacted), as are all large BF16 weights on the
    /// tuned path, unless the checkpoint is [updatable](Checkpoint::with_updates).
    /// `progress` is told the work done and its total, in any unit.
    ///
    /// A checkpoint [with vision](Checkpoint::with_vision) brings its tower, and sessions then take
    /// images. One with a [drafter](Checkpoint::drafter) brings that, and likewise its
    /// [adapters](Checkpoint::with_adapter). A model that has no [plan](CudaPlan), or
    /// cannot fit, is refused before anything is copied.
    pub fn load(
        backend: &CudaBackend,
        checkpoint: &Checkpoint,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let plan = CudaPlan::new(checkpoint)?;
        backend.check_room(plan.weight_bytes())?;
        let decoders = [checkpoint].into_iter().chain(checkpoint.drafter());
        let parameters = decoders.map(|it| it.spec().parameter_count()).sum::<u64>()
            + checkpoint.vision().map_or(0, |it| it.parameter_count());
        let loader = &mut Loader::new(backend, checkpoint, parameters, &mut progress);

        let tower = plan.tower.as_ref().map(|tower| Tower::lower(loader, tower)).transpose()?;
        // A tower multiplies many rows at a time, and would gain nothing.
        let tower_bytes = plan.tower.as_ref().map_or(0, |tower| tower.bytes());
        match checkpoint.updatable_tensors() {
            // Whether values can be packed depends on those values.
            Ok(tensors) => loader.destinations = Some(Destinations::new(tensors)),
            Err(_) => {
                loader.compaction = Compaction::new(backend, plan.weight_bytes() - tower_bytes)?
            }
        }
        let weights = Arc::new(Weights::lower(loader, checkpoint, &plan, None)?);
        let destinations = loader.destinations.take().map(|it| SharedWeights::new(it).into());
        let drafter = checkpoint.drafter().zip(plan.drafter.as_ref()).map(|(checkpoint, plan)| {
            loader.turn_to(checkpoint);
            Weights::lower(loader, checkpoint, plan, Some(&weights)).map(Arc::new)
        });
        let (drafter, tower) = (drafter.transpose()?, tower.map(Arc::new));
        // The loader only enqueues its copies.
        backend.synchronize()?;
        let compaction = std::mem::take(&mut loader.compaction).finish()?.into();
        let (backend, footprint) = (backend.clone(), Arc::new(plan.footprint));
        Ok(Self { backend, footprint, weights, drafter, tower, compaction, destinations })
    }

    /// The GPU that holds it.
    pub fn backend(&self) -> &CudaBackend {
        &self.backend
    }

    /// What it computes.
    pub fn spec(&self) -> &DecoderSpec {
        &self.footprint().spec
    }

    /// The device memory of its weights: that of its plan, less what packing BF16 has saved.
    pub fn device_bytes(&self) -> usize {
        self.footprint().weight_bytes - self.compaction.saved_bytes
    }

    /// The device memory of a BF16 matrix that has been packed. Any other has none here.
    pub fn compact_bytes(&self, matrix: &MatrixSpec) -> Option<u64> {
        self.compaction
            .shares
            .get(&matrix.name)
            .map(|share| (share * matrix.elements() as f64) as u64)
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
        Ok(self.backend.own_share(pages))
    }

    /// The same for a session [with a drafter](crate::CudaModelSession::with_drafter) that has these `needs`.
    pub fn fitting_pages_beside(
        &self,
        needs: DrafterNeeds,
        options: &SessionOptions,
    ) -> Result<usize> {
        self.serving(needs)?.fitting_pages(options)
    }

    /// The same weights, for sessions that provide what a drafter from elsewhere `needs`.
    pub(crate) fn serving(&self, needs: DrafterNeeds) -> Result<Self> {
        if self.drafter.is_some() {
            return Err(Error::Unsupported("a second drafter beside the checkpoint's".into()));
        }
        needs.check(self.spec())?;
        let footprint = Footprint { needs: Some(needs), ..self.footprint().clone() }.into();
        Ok(Self { footprint, ..self.clone() })
    }

    pub(crate) fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    /// Its drafter, as a model of its own.
    pub(crate) fn drafter(&self) -> Option<Self> {
        let (backend, weights) = (self.backend.clone(), self.drafter.clone()?);
        let (footprint, (compaction, destinations)) =
            (self.footprint.drafter.clone()?, Default::default());
        Some(Self {
            backend,
            footprint,
            weights,
            drafter: None,
            tower: None,
            compaction,
            destinations,
        })
    }

    /// Counts a new session, if it is updatable.
    pub(crate) fn add_user(&self) -> Option<WeightUser> {
        self.destinations.as_ref().map(|it| it.join(|_| ()).0)
    }

    /// Whether any weight is no longer the checkpoint's.
    pub(crate) fn is_updated(&self) -> bool {
        self.destinations.as_ref().is_some_and(|it| it.join(|it| it.is_updated).1)
    }

    pub(crate) fn update(&self, updates: &[WeightUpdate]) -> Result<()> {
        let shared = self.destinations.as_ref().ok_or_else(libmir_runtime::Error::not_updatable)?;
        shared.change(|destinations| destinations.update(&self.backend, updates))
    }

    pub(crate) fn tower(&self) -> Option<&Arc<Tower>> {
        self.tower.as_ref()
    }

    pub(crate) fn weights(&self) -> &Weights {
        &self.weights
    }
}

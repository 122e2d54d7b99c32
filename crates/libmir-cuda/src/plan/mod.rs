//! What a model needs of a GPU, and what no GPU can run, worked out without one.

mod footprint;
mod layers;
pub(crate) mod sizes;
mod weights;

use std::fmt;

pub(crate) use footprint::Footprint;
pub(crate) use layers::{BranchPlan, LayerPlan, RoutedPlan};
use libmir_models::{Checkpoint, LayerSpec, VectorSpec, VisionSpec};
use libmir_runtime::SessionOptions;
use mircuda::bf16;
use mircuda_ops::Epilogue;
use rayon::prelude::*;
use sizes::{TowerSizes, Widths};
pub(crate) use weights::{ProjectionPlan, WeightPlan};

use crate::error::Result;

/// How a checkpoint's tensors become weights on a GPU, and what memory that and its sessions take.
///
/// Making one needs no GPU and reads no weight. Loading follows it, so a checkpoint that has a plan is
/// refused later only for its [values](Self::check_values), or for lack of memory.
pub struct CudaPlan<'a> {
    pub(crate) footprint: Footprint,
    pub(crate) embedding: WeightPlan<'a>,
    pub(crate) layers: Vec<LayerPlan<'a>>,
    /// Its weight, unless that is the embedding.
    pub(crate) head: (Option<WeightPlan<'a>>, Epilogue),
    pub(crate) tower: Option<TowerPlan<'a>>,
}

pub(crate) struct TowerPlan<'a> {
    pub spec: &'a VisionSpec,
    /// Adds to the position embeddings.
    pub patch_projection: ProjectionPlan<'a>,
    pub layers: Vec<LayerPlan<'a>>,
    pub projection: ProjectionPlan<'a>,
    pub sizes: TowerSizes,
}

impl<'a> CudaPlan<'a> {
    /// Plans the decoder, and the tower of a checkpoint [with vision](Checkpoint::with_vision).
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let spec = checkpoint.spec();
        let (embedding, layers) = (
            WeightPlan::table(checkpoint, &spec.embedding)?,
            plan_layers(checkpoint, &spec.layers)?,
        );
        let head = (!spec.has_tied_head()).then(|| WeightPlan::table(checkpoint, &spec.head));
        let scaling = Epilogue::new().with_scale(spec.logit_scale);
        let head = (
            head.transpose()?,
            spec.logit_softcap.into_iter().fold(scaling, Epilogue::with_softcap),
        );
        let tower = checkpoint.vision().map(|spec| TowerPlan::new(checkpoint, spec)).transpose()?;

        let weights = layers.iter().flat_map(LayerPlan::weights).chain([&embedding]).chain(&head.0);
        let footprint = Footprint {
            spec: spec.clone(),
            vocabulary: checkpoint.tokenizer_vocabulary(),
            weight_bytes: bytes(weights, spec.vectors())
                + tower.as_ref().map_or(0, TowerPlan::bytes),
            widths: Widths::new(&layers, spec.hidden_size),
            tower: tower.as_ref().map(|tower| tower.sizes),
        };
        Ok(Self { footprint, embedding, layers, head, tower })
    }

    /// Reads all quantized weights, and refuses what loading would: a NaN code, or too large a scale.
    pub fn check_values(&self) -> Result<()> {
        let decoder = self.layers.iter().flat_map(LayerPlan::weights).chain([&self.embedding]);
        let all = decoder.chain(&self.head.0).chain(self.tower.iter().flat_map(TowerPlan::weights));
        let parts =
            all.flat_map(|weight| weight.parts.iter().map(|part| (part.source, weight.layout)));
        parts
            .collect::<Vec<_>>()
            .into_par_iter()
            .try_for_each(|(source, layout)| source.check(layout))
    }

    /// The device memory of the weights.
    pub fn weight_bytes(&self) -> usize {
        self.footprint.weight_bytes
    }

    /// The device memory of a session beside its [KV pool](Checkpoint::plan). Refuses options that the
    /// kernels cannot follow.
    pub fn scratch_bytes(&self, options: &SessionOptions) -> Result<usize> {
        self.footprint.scratch_bytes(self.footprint.session(options)?.limits())
    }

    /// The most pages that a session could have if `free_bytes` are left after the weights. That leaves
    /// room for its scratch, and a reserve of 512 MiB. Fails if not even one fits.
    pub fn fitting_pages(&self, options: &SessionOptions, free_bytes: usize) -> Result<usize> {
        self.footprint.fitting_pages(options, free_bytes)
    }
}

impl fmt::Debug for CudaPlan<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("CudaPlan")
            .field("family", &self.footprint.spec.family)
            .field("weight_bytes", &self.weight_bytes())
            .finish_non_exhaustive()
    }
}

impl<'a> TowerPlan<'a> {
    pub fn new(checkpoint: &'a Checkpoint, spec: &'a VisionSpec) -> Result<Self> {
        let project = |spec, epilogue| ProjectionPlan::stacked(checkpoint, &[spec], epilogue);
        let layers = plan_layers(checkpoint, &spec.layers)?;
        Ok(Self {
            spec,
            patch_projection: project(&spec.patch_projection, Epilogue::new().with_residual())?,
            projection: project(&spec.projection, Epilogue::new())?,
            sizes: TowerSizes::new(spec, &layers)?,
            layers,
        })
    }

    /// The rows of each table of positions that an image can reach.
    pub fn position_rows(&self) -> usize {
        self.spec.max_tokens * self.spec.pool_size
    }

    pub fn bytes(&self) -> usize {
        let positions = 2 * self.position_rows() * self.spec.hidden_size * size_of::<bf16>();
        bytes(self.weights(), self.spec.vectors()) + positions
    }

    fn weights(&self) -> impl Iterator<Item = &WeightPlan<'a>> {
        let ends = self.patch_projection.weights().chain(self.projection.weights());
        self.layers.iter().flat_map(LayerPlan::weights).chain(ends)
    }
}

fn plan_layers<'a>(
    checkpoint: &'a Checkpoint,
    specs: &'a [LayerSpec],
) -> Result<Vec<LayerPlan<'a>>> {
    specs.iter().map(|spec| LayerPlan::new(checkpoint, spec)).collect()
}

fn bytes<'a, 'b: 'a>(
    weights: impl Iterator<Item = &'a WeightPlan<'b>>,
    vectors: impl Iterator<Item = &'a VectorSpec>,
) -> usize {
    let vectors = vectors.map(|vector| vector.len * size_of::<bf16>());
    weights.map(|weight| weight.layout.bytes()).chain(vectors).sum()
}

//! What a model needs of a GPU, and what no GPU can run, worked out without one.

mod adapters;
pub(crate) mod drafting;
mod footprint;
mod layers;
mod role;
mod routed;
pub(crate) mod sizes;
mod split;
mod tower;
mod weights;

use std::fmt;

pub(crate) use adapters::{AdapterPlan, AdapterWidths};
use drafting::DraftingPlan;
pub(crate) use footprint::Footprint;
pub(crate) use layers::{BranchPlan, LayerPlan};
use libmir_models::{Checkpoint, DecoderSpec, DrafterNeeds};
use libmir_runtime::SessionOptions;
use mircuda_ops::Epilogue;
use rayon::prelude::*;
pub(crate) use role::Role;
pub(crate) use routed::RoutedPlan;
use sizes::Widths;
pub(crate) use split::{Split, exchange_elements, piece_elements};
pub(crate) use tower::{IMAGE_PAGE_SIZE, PlainLayerPlan, TowerPlan, TowerSizes};
pub(crate) use weights::{ProjectionPlan, WeightPlan};

use crate::error::{Error, Result};

/// How a checkpoint's tensors become weights on a GPU, and what memory that and its sessions take.
///
/// Making one needs no GPU and reads no weight. Loading follows it, so a checkpoint that has a plan is
/// refused later only for its [values](Self::check_values), or for lack of memory.
pub struct CudaPlan<'a> {
    pub(crate) footprint: Footprint,
    /// A drafter may take its target's.
    pub(crate) embedding: Option<WeightPlan<'a>>,
    /// The table and the projection that make each layer's own input.
    pub(crate) layer_inputs: Option<(WeightPlan<'a>, ProjectionPlan<'a>)>,
    pub(crate) layers: Vec<LayerPlan<'a>>,
    /// Its weight, unless that is the embedding or a target's head.
    pub(crate) head: (Option<WeightPlan<'a>>, Epilogue),
    pub(crate) tower: Option<TowerPlan<'a>>,
    /// Its drafter's plan, and what it has because it is a drafter itself.
    pub(crate) drafter: Option<Box<Self>>,
    pub(crate) drafting: Option<DraftingPlan<'a>>,
}

impl<'a> CudaPlan<'a> {
    /// Plans the decoder, any drafter, and the tower of a checkpoint [with vision](Checkpoint::with_vision).
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        if checkpoint.spec().drafting().is_some() {
            return Err(Error::Unsupported("a drafter without its model".into()));
        }
        Self::of_any(checkpoint, checkpoint.spec())
    }

    /// `target` is the model's own decoder, or that for which it drafts.
    fn of_any(checkpoint: &'a Checkpoint, target: &DecoderSpec) -> Result<Self> {
        let spec = checkpoint.spec();
        let embedding = spec.own_embedding().map(|it| WeightPlan::table(checkpoint, it));
        let layers = spec.layers.iter().map(|it| LayerPlan::new(checkpoint, it, Role::of(spec)));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let layer_inputs = spec.layer_inputs.as_ref().map(|it| {
            let scaling = Epilogue::new().with_scale(it.projection_scale);
            let projection = ProjectionPlan::single(checkpoint, &it.projection, scaling)?;
            Result::<_>::Ok((WeightPlan::table(checkpoint, &it.table)?, projection))
        });
        let head = spec.own_head().map(|it| WeightPlan::table(checkpoint, it));
        let scaling = Epilogue::new().with_scale(spec.logit_scale);
        let head = (
            head.transpose()?,
            spec.logit_softcap.into_iter().fold(scaling, Epilogue::with_softcap),
        );
        let tower = checkpoint.vision().map(|spec| TowerPlan::new(checkpoint, spec)).transpose()?;
        let drafter = checkpoint.drafter().map(|it| Self::of_any(it, spec)).transpose()?;
        let drafting = spec.drafting().map(|it| DraftingPlan::new(checkpoint, it)).transpose()?;

        let mut widths = Widths::new(&layers, spec.hidden_size);
        widths.projected =
            widths.projected.max(spec.layer_inputs.as_ref().map_or(0, |it| it.table.columns));
        for projection in drafting.iter().flat_map(DraftingPlan::projections) {
            widths.prepared = widths.prepared.max(projection.input_features);
        }
        let footprint = Footprint {
            spec: spec.clone(),
            split: Split::of(spec, target),
            vocabulary: checkpoint.tokenizer_vocabulary(),
            weight_bytes: layers
                .iter()
                .map(LayerPlan::other_bytes)
                .chain(tower.iter().map(TowerPlan::bytes))
                .chain(drafting.iter().map(DraftingPlan::table_bytes))
                .chain(drafter.iter().map(Self::weight_bytes))
                .sum(),
            adapters: checkpoint.adapters().len(),
            widths,
            tower: tower.as_ref().map(TowerPlan::sizes).transpose()?,
            drafter: drafter.as_ref().map(|it| it.footprint.clone().into()),
            needs: checkpoint.drafter().map(|it| DrafterNeeds::of(it.spec(), spec)),
        };
        let mut plan = Self {
            footprint,
            embedding: embedding.transpose()?,
            layer_inputs: layer_inputs.transpose()?,
            layers,
            head,
            tower,
            drafter: drafter.map(Box::new),
            drafting,
        };
        plan.footprint.weight_bytes += weights::bytes(plan.decoder_weights(), spec.vectors());
        Ok(plan)
    }

    fn decoder_weights(&self) -> impl Iterator<Item = &WeightPlan<'a>> {
        let inputs = self
            .layer_inputs
            .iter()
            .flat_map(|(table, projection)| projection.weights().chain([table]));
        self.layers
            .iter()
            .flat_map(LayerPlan::weights)
            .chain(&self.embedding)
            .chain(self.drafting.iter().flat_map(DraftingPlan::weights))
            .chain(inputs)
            .chain(&self.head.0)
    }

    /// Reads all quantized weights, and refuses what loading would: a NaN code, or too large a scale.
    pub fn check_values(&self) -> Result<()> {
        self.drafter.iter().try_for_each(|drafter| drafter.check_values())?;
        let all = self.decoder_weights().chain(self.tower.iter().flat_map(TowerPlan::weights));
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

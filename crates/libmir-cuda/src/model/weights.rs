//! All weights of one decoder.

use std::sync::Arc;

use libmir_models::{Checkpoint, KvBounds, LayerInputsSpec};
use mircuda_ops::{NormWeight, Weight};

use super::drafting::Drafting;
use super::layer::Layer;
use super::loader::Loader;
use super::lower;
use super::projection::Projection;
use crate::error::Result;
use crate::plan::CudaPlan;

#[derive(Debug)]
pub(crate) struct Weights {
    pub embedding: Arc<Weight>,
    pub embedding_norm: Option<NormWeight>,
    pub layer_inputs: Option<LayerInputs>,
    pub layers: Vec<Layer>,
    /// One for each layer, but none for a drafter's.
    pub kv_bounds: Vec<Option<KvBounds>>,
    pub final_norm: NormWeight,
    pub head: Projection,
    pub drafting: Drafting,
}

/// What makes each layer's own input.
#[derive(Debug)]
pub(crate) struct LayerInputs {
    pub spec: LayerInputsSpec,
    pub table: Weight,
    pub projection: Projection,
    pub norm: NormWeight,
}

impl Weights {
    /// A drafter comes with its `target`, from which it borrows the tables that it lacks.
    pub(super) fn lower(
        loader: &mut Loader,
        checkpoint: &Checkpoint,
        plan: &CudaPlan,
        target: Option<&Self>,
    ) -> Result<Self> {
        let spec = checkpoint.spec();
        let bounded = if target.is_none() { spec.layers.len() } else { 0 };
        let kv_bounds =
            (0..bounded).map(|layer| checkpoint.kv_bounds(layer)).collect::<Result<_, _>>()?;
        let lender = target.filter(|_| spec.drafting().is_some_and(|it| it.borrows_head));
        let is_tied = plan.head.0.is_none() && lender.is_none();
        let embedding = match &plan.embedding {
            Some(plan) if is_tied => loader.packed(plan)?.into(),
            Some(plan) => loader.table(plan)?.into(),
            None => target.expect("only a drafter lacks an embedding").embedding.clone(),
        };
        let head = plan.head.0.as_ref().map(|it| loader.packed(it).map(Arc::new)).transpose()?;
        let head = head.or_else(|| Some(lender?.head.products[0].weight.clone()));
        let layer_inputs = plan.layer_inputs.as_ref().zip(spec.layer_inputs.clone());
        let layer_inputs = layer_inputs.map(|((table, projection), spec)| {
            let (table, projection) = (loader.table(table)?, loader.projection(projection)?);
            Result::<_>::Ok(LayerInputs { table, projection, norm: loader.norm(&spec.norm)?, spec })
        });
        let layer_inputs = layer_inputs.transpose()?;
        let layers = lower::layers(loader, &plan.layers)?;
        let drafting = plan.drafting.as_ref().map(|it| Drafting::lower(loader, checkpoint, it));
        Ok(Self {
            head: loader.single(head.unwrap_or_else(|| embedding.clone()), plan.head.1)?,
            embedding,
            embedding_norm: loader.optional_norm(spec.embedding_norm.as_ref())?,
            layer_inputs,
            layers,
            kv_bounds,
            final_norm: loader.norm(&spec.final_norm)?,
            drafting: drafting.transpose()?.unwrap_or_default(),
        })
    }
}

//! The products that a drafter has beside its layers.

use libmir_models::{ChainEntry, Checkpoint, DraftingSpec, ProjectionSpec};
use mircuda::bf16;
use mircuda_ops::{Epilogue, MAX_CANDIDATES};

use super::weights::{ProjectionPlan, WeightPlan};
use crate::error::{Error, Result};

pub(crate) struct DraftingPlan<'a> {
    pub spec: &'a DraftingSpec,
    pub fusion: Option<ProjectionPlan<'a>>,
    pub entry: Option<ProjectionPlan<'a>>,
    pub feedback: Option<ProjectionPlan<'a>>,
    /// Gives the scores of clusters, or a selector's contexts.
    pub choice: Option<ProjectionPlan<'a>>,
    /// Those of each layer's two convolutions in turn.
    pub changes: Vec<ProjectionPlan<'a>>,
}

impl<'a> DraftingPlan<'a> {
    pub fn new(checkpoint: &'a Checkpoint, spec: &'a DraftingSpec) -> Result<Self> {
        let single =
            |it: &'a ProjectionSpec| ProjectionPlan::single(checkpoint, it, Epilogue::new());
        let optional = |it: Option<&'a ProjectionSpec>| it.map(single).transpose();
        let chain = spec.chain();
        let entry = chain
            .and_then(|it| if let ChainEntry::Projected(it) = &it.entry { Some(it) } else { None });
        if !checkpoint.spec().embedding.columns.is_multiple_of(2) {
            return Err(Error::Unsupported("a drafter whose features have an odd width".into()));
        }
        let count = listed(spec);
        if count > MAX_CANDIDATES {
            return Err(Error::Unsupported(format!(
                "a drafter that looks at its best {count}, and not up to {MAX_CANDIDATES}"
            )));
        }
        Ok(Self {
            spec,
            fusion: optional(spec.fusion.as_ref())?,
            entry: optional(entry)?,
            feedback: optional(chain.and_then(|it| it.feedback.as_ref()))?,
            choice: optional(spec.choice())?,
            changes: spec.convolutions().map(|it| single(&it.change)).collect::<Result<_>>()?,
        })
    }

    pub fn projections(&self) -> impl Iterator<Item = &ProjectionPlan<'a>> {
        let single = [&self.fusion, &self.entry, &self.feedback, &self.choice];
        single.into_iter().flatten().chain(&self.changes)
    }

    pub fn weights(&self) -> impl Iterator<Item = &WeightPlan<'a>> {
        self.projections().flat_map(ProjectionPlan::weights)
    }

    /// The device memory of a selector's tables.
    pub fn table_bytes(&self) -> usize {
        let selector = self.spec.block().and_then(|it| it.selector.as_ref());
        selector.map_or(0, |it| 2 * it.next.rows * it.next.columns * size_of::<bf16>())
    }
}

/// How many of its best clusters or tokens a drafter looks at, if it does so.
pub(crate) fn listed(spec: &DraftingSpec) -> usize {
    let clusters = spec.chain().and_then(|it| Some(it.clusters.as_ref()?.kept));
    clusters.or_else(|| Some(spec.block()?.selector.as_ref()?.candidates)).unwrap_or(0)
}

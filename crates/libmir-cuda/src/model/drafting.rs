//! What a drafter has beside its layers.

use std::convert::identity;

use libmir_models::{Checkpoint, TokenTable};
use mircuda::DeviceBuffer;
use mircuda_ops::{Clusters, Codebooks, HeadTokens, NormWeight};

use super::loader::Loader;
use super::projection::Projection;
use crate::error::Result;
use crate::plan::drafting::DraftingPlan;

/// The weights that its `DraftingSpec` names. A model that drafts with its own layers alone has none.
#[derive(Debug, Default)]
pub(crate) struct Drafting {
    /// One for each tap, or one for all.
    pub tap_norms: Vec<NormWeight>,
    pub fusion: Option<Projection>,
    pub feature_norm: Option<NormWeight>,
    pub entry: Option<Projection>,
    pub feedback: Option<Projection>,
    pub clusters: Option<(Projection, Clusters)>,
    pub selector: Option<(Projection, Codebooks)>,
    /// Two for each layer, if it has any.
    pub convolutions: Vec<ConvolutionWeights>,
    /// Absent where each row of the head is its own token.
    pub head_tokens: Option<HeadTokens>,
}

#[derive(Debug)]
pub(crate) struct ConvolutionWeights {
    pub taps: usize,
    pub base: DeviceBuffer<f32>,
    pub change: Projection,
}

impl Drafting {
    pub(super) fn lower(
        loader: &mut Loader,
        checkpoint: &Checkpoint,
        plan: &DraftingPlan,
    ) -> Result<Self> {
        let (spec, mut choice) = (plan.spec, loader.optional_projection(plan.choice.as_ref())?);
        let table =
            |loader: &mut Loader, table: &TokenTable| loader.upload(&checkpoint.tokens(table)?);
        let mut drafting = Self {
            tap_norms: spec.tap_norms.iter().map(|it| loader.norm(it)).collect::<Result<_>>()?,
            fusion: loader.optional_projection(plan.fusion.as_ref())?,
            feature_norm: loader.optional_norm(spec.feature_norm.as_ref())?,
            entry: loader.optional_projection(plan.entry.as_ref())?,
            feedback: loader.optional_projection(plan.feedback.as_ref())?,
            head_tokens: spec
                .head_tokens
                .as_ref()
                .map(|it| table(loader, it).map(HeadTokens::Listed))
                .transpose()?,
            ..Self::default()
        };
        if let Some(it) = spec.chain().and_then(|chain| chain.clusters.as_ref()) {
            let (members, count) = (table(loader, &it.tokens)?, it.scores.output_features());
            drafting.clusters = choice.take().zip(Some(Clusters { members, count, kept: it.kept }));
        }
        let Some(block) = spec.block() else { return Ok(drafting) };
        if let Some(it) = &block.selector {
            let [previous, next] =
                [&it.previous, &it.next].map(|table| loader.first_rows(table, table.rows));
            drafting.selector = choice.zip(Some(Codebooks {
                previous: previous?,
                next: next?,
                kept: it.candidates,
            }));
        }
        for (it, change) in block.convolutions.as_flattened().iter().zip(&plan.changes) {
            let (base, change) = (loader.vector(&it.base, identity)?, loader.projection(change)?);
            drafting.convolutions.push(ConvolutionWeights { taps: it.taps, base, change });
        }
        Ok(drafting)
    }
}

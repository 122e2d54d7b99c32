//! What all of them have: their layers, the features of their target, and a way to choose.

use std::sync::Arc;

use libmir_models::SessionPlan;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Candidate, Features, Guesses, HeadTokens, MAX_CANDIDATES, Sampler, SamplerOperands, SamplerRow,
};

use crate::error::Result;
use crate::model::{CudaModel, Drafting};
use crate::plan::drafting::listed;
use crate::plan::sizes::{DraftingWidths, activation_rows, choice_rows};
use crate::session::activations::first_rows;
use crate::session::decoder::Decoder;
use crate::session::peers::Peers;
use crate::session::pool::KvPool;

#[derive(Debug)]
pub(in crate::session) struct Learned {
    pub(super) decoder: Decoder,
    pub(super) target: CudaModel,
    pub(super) stream: Stream,
    pub(super) widths: DraftingWidths,
    tapped: DeviceBuffer<bf16>,
    fused: DeviceBuffer<bf16>,
    /// Room for rows of one feature and of two, and for the output of a small product.
    pub(super) narrow: DeviceBuffer<bf16>,
    pub(super) wide: DeviceBuffer<bf16>,
    pub(super) aside: DeviceBuffer<bf16>,
    pub(super) moves: Features,
    pub(super) guesses: Guesses,
    sampler: Sampler,
    /// Each lists as many candidates as its method looks at.
    settings: DeviceBuffer<SamplerRow>,
    first_tokens: HeadTokens,
    best: DeviceBuffer<u32>,
    candidates: DeviceBuffer<Candidate>,
}

/// Each row's best element, and its list of the best.
pub(super) struct Ranking {
    pub best: DeviceBuffer<u32>,
    pub candidates: DeviceBuffer<Candidate>,
}

impl Learned {
    pub fn new(
        model: &CudaModel,
        target: &CudaModel,
        plan: &SessionPlan,
        kv: &KvPool,
        peers: Option<Arc<Peers>>,
    ) -> Result<Self> {
        let (backend, spec, limits) = (model.backend(), model.spec(), plan.limits());
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let (widths, choices) =
            (DraftingWidths::new(spec, limits.hidden_size), choice_rows(limits));
        let [tapped, fused, narrow, wide] =
            widths.buffers().map(|it| pool.allocate(stream, activation_rows(limits) * it));
        let setting = SamplerRow::candidates(spec.drafting().map_or(0, listed));
        Ok(Self {
            decoder: Decoder::new(model, plan, (kv, target.spec().layers.len()), peers)?,
            target: target.clone(),
            stream: stream.clone(),
            widths,
            tapped: tapped?,
            fused: fused?,
            narrow: narrow?,
            wide: wide?,
            aside: pool.allocate(stream, choices * widths.aside)?,
            moves: Features::compile(compiler)?,
            guesses: Guesses::compile(compiler)?,
            sampler: Sampler::prepare(compiler, pool, stream)?,
            settings: pool.upload(stream, &vec![setting; choices])?,
            first_tokens: HeadTokens::First(
                model.footprint().logit_width().min(limits.vocabulary) as u32
            ),
            best: pool.allocate(stream, choices)?,
            candidates: pool.allocate(stream, choices * MAX_CANDIDATES)?,
        })
    }

    /// Enqueues a copy of the target's `stream` after so many `layers`, if it reads that.
    pub(super) fn copy_tap(&self, layers: usize, stream: &DeviceBuffer<bf16>) -> Result<()> {
        let Some(spec) = self.decoder.model.spec().drafting() else { return Ok(()) };
        let (target, own_norms) = (self.target.weights(), &self.weights().tap_norms);
        let width = self.target.spec().hidden_size;
        let copy = |part, norm| {
            let tapped = &mut first_rows(&self.tapped, stream.len() / width, self.widths.tapped)?;
            Ok(self.decoder.norm.execute_into_part(
                &self.stream,
                (stream, width),
                norm,
                (tapped, part),
            )?)
        };
        if spec.taps.is_empty() && layers == target.layers.len() {
            return copy(0, Some(&target.final_norm));
        }
        let mut parts = (0..spec.taps.len()).filter(|&part| spec.taps[part] == layers);
        parts.try_for_each(|part| {
            copy(part, own_norms.get(part).filter(|_| own_norms.len() == spec.taps.len()))
        })
    }

    pub(super) fn weights(&self) -> &Drafting {
        &self.decoder.model.weights().drafting
    }

    /// Enqueues the making of features from the taps.
    pub(super) fn fuse(&mut self, rows: usize) -> Result<DeviceBuffer<bf16>> {
        let (model, mut features) = (self.decoder.model.clone(), self.features(rows)?);
        let Drafting { tap_norms, fusion, .. } = &model.weights().drafting;
        if let Some((fusion, spec)) = fusion.as_ref().zip(model.spec().drafting()) {
            let norm = tap_norms.first().filter(|_| tap_norms.len() != spec.taps.len());
            self.decoder.branches.project(
                (&first_rows(&self.tapped, rows, self.widths.tapped)?, norm),
                fusion,
                &mut features,
            )?;
        }
        Ok(features)
    }

    /// Where the features lie.
    pub(super) fn features(&self, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(
            if self.weights().fusion.is_some() { &self.fused } else { &self.tapped },
            rows,
            self.widths.feature,
        )
    }

    pub(super) fn head_tokens(&self) -> &HeadTokens {
        self.weights().head_tokens.as_ref().unwrap_or(&self.first_tokens)
    }

    /// Enqueues the logits of so many `rows` of the residual stream.
    pub(super) fn logits(
        &mut self,
        stream: &DeviceBuffer<bf16>,
        rows: usize,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut logits = self.decoder.logits(rows)?;
        self.decoder.head(stream, &mut logits).map(|()| logits)
    }

    /// Enqueues the ranking of the first `count` elements in each of so many `rows`.
    pub(super) fn rank(
        &mut self,
        (logits, rows): (&DeviceBuffer<bf16>, usize),
        count: usize,
    ) -> Result<Ranking> {
        let (mut best, mut candidates) =
            (self.best.view(..rows)?, self.candidates.view(..rows * MAX_CANDIDATES)?);
        let mut operands = SamplerOperands {
            logits,
            vocabulary: count,
            rows: &self.settings.view(..rows)?,
            tokens: &mut best,
            candidates: Some(&mut candidates),
        };
        self.sampler.execute(&self.stream, &mut operands)?;
        Ok(Ranking { best, candidates })
    }
}

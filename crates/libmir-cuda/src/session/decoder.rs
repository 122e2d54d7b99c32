//! The launches of one pass through a model, from tokens to logits.

use std::sync::Arc;

use libmir_models::SessionPlan;
use libmir_runtime::backend::EmbeddingSpan;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Batch, Embedding, EmbeddingOperands, RmsNorm, TokenRecord};

use super::activations::{Residual, first_rows};
use super::adapters::Adapting;
use super::branches::Branches;
use super::launches::{Launches, Operation};
use super::layer_inputs::OwnInputs;
use super::mixers::{Mixers, Purpose, Room};
use super::peers::Peers;
use super::pool::KvPool;
use super::routing::Dispatcher;
use crate::error::Result;
use crate::model::{Branch, CudaModel, Entrance, Layer};
use crate::plan::sizes::{activation_rows, choice_rows};

#[derive(Debug)]
pub(super) struct Decoder {
    pub model: CudaModel,
    stream: Stream,
    embedding: Embedding,
    pub norm: RmsNorm,
    own_inputs: Option<OwnInputs>,
    pub mixers: Mixers,
    pub branches: Branches,
    /// Present if any layer has experts.
    pub dispatcher: Option<Dispatcher>,
    /// Some rows of the residual stream, or of any other buffer.
    selected: DeviceBuffer<bf16>,
    logits: DeviceBuffer<bf16>,
    pub launches: Launches,
}

/// The token of each row of a pass, as an [`Embedding`] takes them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tokens<'a> {
    /// Each is a token, or [refers](Embedding::sampled) to one that the host has not seen.
    pub ids: &'a DeviceBuffer<u32>,
    /// The tokens that the last step sampled.
    pub sampled: &'a DeviceBuffer<u32>,
}

/// Where the rows of a pass lie.
pub(super) struct Pass<'a> {
    pub kv: &'a mut KvPool,
    /// One for each group.
    pub batches: &'a [Batch],
    /// The only rows that go on once all keys and values are stored, and their batches.
    pub narrowing: Option<(&'a DeviceBuffer<u32>, &'a [Batch])>,
    pub purpose: Purpose,
}

impl<'a> Pass<'a> {
    pub fn new(kv: &'a mut KvPool, batches: &'a [Batch], purpose: Purpose) -> Self {
        Self { kv, batches, narrowing: None, purpose }
    }
}

impl Decoder {
    /// The model's layers have the plan's places from `first_layer` on. A drafter's come after its target's. It
    /// changes no answer, so it need not be deterministic, nor have all tokens.
    pub fn new(
        model: &CudaModel,
        plan: &SessionPlan,
        (kv, first_layer): (&KvPool, usize),
        peers: Option<Arc<Peers>>,
    ) -> Result<Self> {
        let (backend, limits, widths) = (model.backend(), plan.limits(), &model.footprint().widths);
        let (pool, stream) = (backend.pool(), backend.stream());
        let (choices, rows) = (choice_rows(limits), activation_rows(limits));
        let (is_drafter, is_deterministic) =
            (first_layer > 0, limits.deterministic && first_layer == 0);
        let mut embedding = Embedding::compile(backend.compiler())?.with_clamping(is_drafter);
        if let Some(split) = model.footprint().split.as_ref().filter(|it| it.has_embedding) {
            embedding = embedding.with_part(split.part.tokens.start, split.vocabulary)?;
        }
        let mut branches = Branches::new(backend, widths, rows, is_deterministic)?;
        branches.peers = peers;
        branches.adapting =
            widths.adapters.map(|it| Adapting::new(backend, it, rows)).transpose()?;
        let dispatcher =
            widths.routing.map(|it| Dispatcher::new(model, it, rows, is_deterministic));
        let own_inputs = model.weights().layer_inputs.as_ref();
        let own_inputs = own_inputs.map(|it| OwnInputs::new(backend, embedding.clone(), it, rows));
        Ok(Self {
            model: model.clone(),
            stream: stream.clone(),
            embedding,
            norm: RmsNorm::compile(backend.compiler())?,
            own_inputs: own_inputs.transpose()?,
            mixers: Mixers::new(model, plan, (kv, first_layer), is_deterministic)?,
            branches,
            dispatcher: dispatcher.transpose()?,
            selected: pool.allocate(stream, choices * widths.attended.max(widths.projected))?,
            logits: pool.allocate(stream, choices * model.footprint().logit_width())?,
            launches: Launches::default(),
        })
    }

    /// Enqueues the tokens' scaled rows of the embedding.
    pub fn look_up(
        &self,
        Tokens { ids, sampled }: Tokens,
        record: Option<TokenRecord>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (table, scale) = (&self.model.weights().embedding, self.model.spec().embedding_scale);
        let record =
            record.map(|TokenRecord { slots, token_ids }| TokenRecord { slots, token_ids });
        let mut lookup =
            EmbeddingOperands { tokens: ids, sampled: Some(sampled), record, table, scale, output };
        self.embedding.execute(&self.stream, &mut lookup)?;
        self.table_peers().map_or(Ok(()), |peers| peers.sum(lookup.output))
    }

    /// Those that have the other rows of its tables.
    fn table_peers(&self) -> Option<Arc<Peers>> {
        let split = self.model.footprint().split.as_ref();
        split.filter(|it| it.has_embedding).and_then(|_| self.branches.peers.clone())
    }

    /// Starts the residual stream with those rows, after any norm.
    pub fn embed(&self, tokens: Tokens, record: Option<TokenRecord>) -> Result<Residual<'static>> {
        let activations = &self.branches.activations;
        let mut residual = activations.residual(tokens.ids.len(), None)?;
        let Some(norm) = &self.model.weights().embedding_norm else {
            return self.look_up(tokens, record, &mut residual.values).map(|()| residual);
        };
        let mut unnormed = activations.unnormed(residual.rows)?;
        self.look_up(tokens, record, &mut unnormed)?;
        self.norm.execute(&self.stream, &unnormed, norm, &mut residual.values)?;
        Ok(residual)
    }

    /// Makes each layer's own input, if the layers have any.
    pub fn deal(
        &mut self,
        tokens: Tokens,
        spans: &[(usize, EmbeddingSpan)],
        embedded: &Residual,
    ) -> Result<()> {
        if let Some((own, weights)) =
            self.own_inputs.as_ref().zip(self.model.weights().layer_inputs.as_ref())
        {
            let mut looked_up = own.look_up(weights, (tokens.ids, tokens.sampled), spans)?;
            self.table_peers().map_or(Ok(()), |peers| peers.sum(&mut looked_up))?;
            own.make(weights, &looked_up, embedded, &mut self.branches)?;
            self.launches.end(Operation::LayerInputs);
        }
        Ok(())
    }

    /// Enqueues the layers, and returns the residual stream. `tap` sees it after each number of layers. The first
    /// mixer takes any `direct` input in its place.
    pub fn run(
        &mut self,
        mut pass: Pass,
        (mut residual, mut direct): (Residual, Option<Residual>),
        mut tap: impl FnMut(usize, &DeviceBuffer<bf16>) -> Result<()>,
    ) -> Result<DeviceBuffer<bf16>> {
        let (model, rows) = (self.model.clone(), residual.rows);
        let (layers, last_writer) = (&model.weights().layers, model.footprint().last_writer());
        for (index, layer) in layers.iter().enumerate() {
            tap(index, &residual.values)?;
            let mut heads = self
                .branches
                .enter(direct.take().as_ref().unwrap_or(&residual), &layer.attention)?;
            self.launches.end(Operation::Heads(index));
            let is_done = index == last_writer && pass.purpose == Purpose::Memory;
            let mut attended = self.mix(&mut pass, (index, layer), &mut heads, !is_done)?;
            if is_done {
                return Ok(residual.values);
            }
            if let Some((kept, batches)) = pass.narrowing.filter(|_| index == last_writer) {
                let mut narrow = self.branches.activations.residual(kept.len(), None)?;
                self.stream
                    .copy(&self.select(kept, (&residual.values, rows))?, &mut narrow.values)?;
                (residual, attended, pass.batches) =
                    (narrow, self.select(kept, (&attended, rows))?, batches);
            }
            let middle = layer.feed_forward_entrance();
            residual = self.branches.leave(residual, &layer.attention, &attended, middle)?;
            self.launches.end(Operation::AttentionOutput(index));
            let next = layers.get(index + 1).map(|next| next.attention.entrance());
            residual = self.feed_forward(
                residual,
                index,
                layer,
                next.filter(|_| layer.input_branch.is_none()),
            )?;
            if let Some((branch, own_inputs)) =
                layer.input_branch.as_ref().zip(self.own_inputs.as_ref())
            {
                let mut own = own_inputs.of_layer(index, rows)?;
                if let Some((kept, _)) = pass.narrowing.filter(|_| index >= last_writer) {
                    own = self.select(kept, (&own, rows))?;
                }
                residual = self.take_own_input(residual, (index, branch), own, next)?;
            }
        }
        tap(layers.len(), &residual.values)?;
        Ok(residual.values)
    }

    /// Enqueues what lies between a layer's first two projections. Its output is made only if it `is_read`.
    pub fn mix(
        &mut self,
        Pass { kv, batches, purpose, .. }: &mut Pass,
        layer: (usize, &Layer),
        heads: &mut DeviceBuffer<bf16>,
        is_read: bool,
    ) -> Result<DeviceBuffer<bf16>> {
        let Self { branches, launches, .. } = self;
        if layer.1.shared_norms.iter().any(Option::is_some) {
            let rows = heads.len() / layer.1.attention.input.output_features;
            branches.peers()?.norm((heads, rows), &layer.1.shared_norms)?;
        }
        self.mixers.execute(
            layer,
            Room { kv, batches, branches, launches, purpose: *purpose, is_read },
            heads,
        )
    }

    /// Enqueues the entry into any states of the tails' rows that stand. Each sequence has `accepted` so many drafts.
    pub fn accept(
        &self,
        kv: &mut KvPool,
        batches: &[Batch],
        accepted: &DeviceBuffer<u32>,
    ) -> Result<()> {
        match batches[0].has_drafts() {
            true => self.mixers.accept(&self.model.weights().layers, kv, batches, accepted),
            false => Ok(()),
        }
    }

    /// Runs the final norm and the head on rows of the residual stream.
    pub fn head(
        &mut self,
        rows: &DeviceBuffer<bf16>,
        logits: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        if self.model.footprint().split.as_ref().is_none_or(|it| !it.has_head) {
            return self.own_head(rows, logits);
        }
        let count = logits.len() / self.model.footprint().logit_width();
        self.own_head(rows, &mut self.branches.peers()?.own_logits(count)?)?;
        self.branches.peers()?.gather_logits(logits)
    }

    /// In place of that, a rank finds its own best token for each of so many rows.
    pub fn propose(&mut self, rows: &DeviceBuffer<bf16>, count: usize) -> Result<()> {
        self.own_head(rows, &mut self.branches.peers()?.own_logits(count)?)?;
        self.branches.peers()?.propose(count)
    }

    fn own_head(
        &mut self,
        rows: &DeviceBuffer<bf16>,
        logits: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let weights = self.model.weights();
        self.branches.project((rows, Some(&weights.final_norm)), &weights.head, logits)
    }

    /// The first `rows` of its own logits.
    pub fn logits(&self, rows: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.logits, rows, self.model.footprint().logit_width())
    }

    /// Copies the `kept` ones of so many `rows` of `values`, over the last such copy.
    pub fn select(
        &self,
        kept: &DeviceBuffer<u32>,
        (values, rows): (&DeviceBuffer<bf16>, usize),
    ) -> Result<DeviceBuffer<bf16>> {
        let mut selected = first_rows(&self.selected, kept.len(), values.len() / rows)?;
        self.embedding.select_rows(&self.stream, kept, values, &mut selected)?;
        Ok(selected)
    }

    fn take_own_input<'a>(
        &mut self,
        residual: Residual<'a>,
        (index, branch): (usize, &Branch),
        mut own: DeviceBuffer<bf16>,
        next: Option<Entrance<'a>>,
    ) -> Result<Residual<'a>> {
        self.branches.project((&residual.values, None), &branch.input, &mut own)?;
        let residual = self.branches.leave(residual, branch, &own, next)?;
        self.launches.end(Operation::InputBranch(index));
        Ok(residual)
    }

    /// For one row an MLP is two launches, and experts are three. An MLP beside experts starts ahead of
    /// their router, which then runs beside it.
    fn feed_forward<'a>(
        &mut self,
        mut residual: Residual<'a>,
        index: usize,
        layer: &Layer,
        next: Option<Entrance<'a>>,
    ) -> Result<Residual<'a>> {
        let Self { branches, dispatcher, launches, .. } = self;
        let mut begun = None;
        if let Some(mlp) = &layer.mlp {
            begun = Some((mlp, branches.enter(&residual, mlp)?));
            launches.end(Operation::GateUp(index));
        }
        if let Some((routed, dispatcher)) = layer.routed.as_ref().zip(dispatcher.as_mut()) {
            let mut scored = dispatcher.score(branches, &residual, index, routed)?;
            launches.end(Operation::Router(index));
            if let Some((mlp, activated)) = begun.take_if(|_| scored.is_normed_apart()) {
                scored.beside = Some(branches.set_aside(&residual, mlp, &activated)?);
                launches.end(Operation::Down(index));
            } else if let Some((_, activated)) = &mut begun {
                dispatcher.weigh_shared(branches, &residual, &scored, activated)?;
                launches.end(Operation::SharedGate(index));
            }
            scored.is_followed = begun.is_some();
            residual = dispatcher.run(branches, residual, &scored, next)?;
            launches.end(Operation::Experts(index));
        }
        if let Some((mlp, activated)) = begun {
            residual = branches.leave(residual, mlp, &activated, next)?;
            launches.end(Operation::Down(index));
        }
        Ok(residual)
    }
}

use libmir_runtime::backend::Limits;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Batch, Embedding, EmbeddingOperands, FusedAttentionOperands, PageCopier, TokenRecord,
};

use super::activations::{Activations, first_rows};
use super::attention::LayerAttention;
use super::capacity::activation_rows;
use super::choice::{Choices, Chooser};
use super::inputs::Inputs;
use super::profile::{Launches, Operation};
use super::routing::Dispatcher;
use super::spans::SpanWriter;
use crate::model::{FeedForward, Merge};
use crate::{CudaModel, PagedKvCache, Result};

/// The launches of one step, from tokens to sampled tokens, and the memory that they write.
#[derive(Debug)]
pub(super) struct Decoder {
    model: CudaModel,
    limits: Limits,
    embedding: Embedding,
    pub spans: SpanWriter,
    pub chooser: Chooser,
    page_copier: PageCopier,
    attention: LayerAttention,
    pub caches: Vec<PagedKvCache>,
    pub activations: Activations,
    /// Present if any layer has experts.
    pub dispatcher: Option<Dispatcher>,
    /// In prefill, the last row of the residual stream of each sequence.
    last_rows: DeviceBuffer<bf16>,
    logits: DeviceBuffer<bf16>,
    /// The token in each KV slot.
    pub token_ids: DeviceBuffer<u32>,
    pub launches: Launches,
}

impl Decoder {
    pub fn new(model: &CudaModel, limits: Limits) -> Result<Self> {
        let backend = model.backend();
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let (sequences, rows) = (limits.max_sequences, activation_rows(&limits));
        let logits = sequences * limits.vocabulary;
        let experts = Dispatcher::spec(model.weights(), rows)?;

        let storage = model.storage(&limits)?;
        let caches = storage
            .into_iter()
            .enumerate()
            .map(|(layer, spec)| backend.prepare_paged_kv(layer, spec));
        let caches = caches.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            model: model.clone(),
            limits,
            embedding: Embedding::compile(compiler)?,
            spans: SpanWriter::new(model, limits)?,
            chooser: Chooser::new(backend, &limits)?,
            page_copier: PageCopier::compile(compiler)?,
            attention: LayerAttention::new(model, &caches, &limits)?,
            caches,
            activations: Activations::new(
                backend,
                &model.weights().layers,
                limits.hidden_size,
                rows,
                limits.deterministic,
            )?,
            dispatcher: experts
                .map(|spec| {
                    Dispatcher::new(backend, model.weights(), rows, spec, limits.deterministic)
                })
                .transpose()?,
            last_rows: pool.allocate(stream, sequences * limits.hidden_size)?,
            logits: pool.allocate(stream, logits)?,
            token_ids: pool.allocate(stream, limits.page_count * limits.page_size)?,
            launches: Launches::default(),
        })
    }

    /// Enqueues the step that `inputs` holds. `previous` is what the step before it chose.
    pub fn forward(
        &mut self,
        stream: &Stream,
        inputs: &Inputs,
        previous: &Choices,
        choices: &mut Choices,
    ) -> Result<()> {
        let (model, batch) = (self.model.clone(), inputs.batch());
        let mut residual = self.activations.residual(batch.rows())?;
        let [tokens, slots] = inputs.tokens_and_slots()?;
        self.activations.norm_ahead(None, batch.rows())?;
        let mut lookup = EmbeddingOperands {
            tokens: &tokens,
            sampled: Some(&previous.tokens),
            record: Some(TokenRecord { slots: &slots, token_ids: &mut self.token_ids }),
            table: &model.weights().embedding,
            scale: model.spec().embedding_scale,
            output: &mut residual,
        };
        self.launches.begin_step();
        self.embedding.execute(stream, &mut lookup)?;
        for (first_row, span) in inputs.spans() {
            self.spans.write(stream, span, *first_row, &mut residual)?;
        }
        self.launches.end(Operation::Embedding);

        let layers = &model.weights().layers;
        for (index, layer) in layers.iter().enumerate() {
            let (mut attended, mut rows) = (self.attend(stream, batch, index)?, batch.rows());
            if inputs.narrows() && index + 1 == layers.len() {
                (attended, rows) = (self.narrow(stream, inputs, &attended)?, batch.sequences());
            }
            let next = layer.feed_forward_entrance();
            self.activations.leave(stream, &layer.attention, &attended, rows, next)?;
            self.launches.end(Operation::AttentionOutput(index));
            self.feed_forward(stream, rows, index)?;
        }

        let mut last = self.activations.residual(batch.sequences())?;
        if inputs.final_rows() > batch.sequences() {
            last = self.select_last(stream, inputs, &residual, &self.last_rows)?;
        }
        let mut logits = self.logits(batch.sequences())?;
        self.activations.logits(stream, model.weights(), &last, &mut logits)?;
        self.launches.end(Operation::Logits);
        self.chooser.choose(stream, &logits, inputs, &self.token_ids, choices)?;
        self.launches.end(Operation::Sampling);
        Ok(())
    }

    /// Returns the output of attention. For a few rows it is two launches.
    fn attend(
        &mut self,
        stream: &Stream,
        batch: &Batch,
        index: usize,
    ) -> Result<DeviceBuffer<bf16>> {
        let Self { model, activations, launches, .. } = self;
        let (layer, rows) = (&model.weights().layers[index], batch.rows());
        let mut projections = activations.enter(stream, &layer.attention, rows)?;
        launches.end(Operation::Heads(index));

        let mut attended = activations.attended(&layer.attention, rows)?;
        let mut operands = FusedAttentionOperands {
            projections: &mut projections,
            transform: &layer.transform,
            cache: self.caches[index].pages_mut(),
            batch,
            settings: &layer.settings,
            output: &mut attended,
        };
        self.attention.of_layer(index).execute_fused(stream, &mut operands)?;
        launches.end(Operation::Attention(index));
        Ok(attended)
    }

    /// Moves each sequence's last row to the front of the residual stream, and returns those of
    /// `attended`.
    fn narrow(
        &self,
        stream: &Stream,
        inputs: &Inputs,
        attended: &DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let residual = self.activations.residual(inputs.batch().rows())?;
        let last = self.select_last(stream, inputs, &residual, &self.last_rows)?;
        stream.copy(&last, &mut residual.view(..last.len())?)?;
        self.select_last(stream, inputs, attended, self.activations.spent_heads())
    }

    /// In prefill, copies each sequence's last row of `values` to the start of `room`.
    fn select_last(
        &self,
        stream: &Stream,
        inputs: &Inputs,
        values: &DeviceBuffer<bf16>,
        room: &DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let batch = inputs.batch();
        let mut last = first_rows(room, batch.sequences(), values.len() / batch.rows())?;
        self.embedding.select_rows(stream, &inputs.last_rows()?, values, &mut last)?;
        Ok(last)
    }

    /// For one row an MLP is two launches, and experts are three.
    fn feed_forward(&mut self, stream: &Stream, rows: usize, index: usize) -> Result<()> {
        let Self { model, activations, launches, .. } = self;
        let layers = &model.weights().layers;
        let next = layers.get(index + 1).map(|next| next.attention.entrance());
        if let FeedForward::Dense(mlp) = &layers[index].feed_forward {
            let activated = activations.enter(stream, mlp, rows)?;
            launches.end(Operation::GateUp(index));
            activations.leave(stream, mlp, &activated, rows, next)?;
            launches.end(Operation::Down(index));
        }
        if let (Some(routed), Some(dispatcher)) = (layers[index].routed(), &mut self.dispatcher) {
            dispatcher.score(stream, activations, routed, rows)?;
            launches.end(Operation::Router(index));
            if let Merge::Beside { mlp, .. } = &routed.merge {
                let activated = activations.enter(stream, mlp, rows)?;
                launches.end(Operation::GateUp(index));
                activations.set_aside(stream, mlp, &activated, rows)?;
                launches.end(Operation::Down(index));
            }
            dispatcher.run(stream, activations, index, routed, rows, next)?;
            launches.end(Operation::Experts(index));
        }
        Ok(())
    }

    /// Enqueues a copy of a page, in all layers and in the token ids.
    pub fn copy_page(&mut self, stream: &Stream, from: u32, to: u32) -> Result<()> {
        let mut pools = vec![self.token_ids.view(..)?];
        for cache in &mut self.caches {
            pools.extend(cache.pages_mut().pools()?);
        }
        Ok(self.page_copier.execute(stream, &mut pools, self.limits.page_count, from, to)?)
    }

    pub fn logits(&self, sequences: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.logits, sequences, self.limits.vocabulary)
    }
}

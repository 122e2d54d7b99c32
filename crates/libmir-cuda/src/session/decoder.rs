use libmir_runtime::backend::{Limits, NO_TOKEN, Positions};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Attention, Batch, Candidate, Embedding, EmbeddingOperands, FusedAttentionOperands,
    MAX_CANDIDATES, Sampler, SamplerOperands, SamplerRow,
};

use super::activations::{Activations, first_rows};
use super::capacity::activation_rows;
use super::inputs::Inputs;
use super::routing::Dispatcher;
use crate::model::FeedForward;
use crate::{CudaModel, PagedKvCache, Result};

/// The launches of one step, from tokens to sampled tokens, and the memory that they write.
#[derive(Debug)]
pub(super) struct Decoder {
    model: CudaModel,
    limits: Limits,
    embedding: Embedding,
    sampler: Sampler,
    attention: Vec<Attention>,
    pub caches: Vec<PagedKvCache>,
    pub activations: Activations,
    /// Present if any layer has experts.
    pub dispatcher: Option<Dispatcher>,
    /// In prefill, the last row of the residual stream of each sequence.
    last_rows: DeviceBuffer<bf16>,
    logits: DeviceBuffer<bf16>,
    pub tokens: DeviceBuffer<u32>,
    pub candidates: DeviceBuffer<Candidate>,
}

impl Decoder {
    pub fn new(model: &CudaModel, limits: Limits) -> Result<Self> {
        let (backend, layers) = (model.backend(), &model.spec().layers);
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
        let attention = caches.iter().zip(layers).map(|(cache, layer)| {
            Attention::prepare(
                compiler,
                pool,
                stream,
                cache.pages().layout(),
                layer.attention.query_heads,
            )
        });
        Ok(Self {
            model: model.clone(),
            limits,
            embedding: Embedding::compile(compiler)?,
            sampler: Sampler::compile(compiler)?,
            attention: attention.collect::<Result<_, _>>()?,
            caches,
            activations: Activations::new(backend, model.weights(), rows)?,
            dispatcher: experts
                .map(|spec| Dispatcher::new(backend, model.weights(), rows, spec))
                .transpose()?,
            last_rows: pool.allocate(stream, sequences * limits.hidden_size)?,
            logits: pool.allocate(stream, logits)?,
            tokens: pool.upload(stream, &vec![NO_TOKEN; sequences])?,
            candidates: pool.allocate(stream, sequences * MAX_CANDIDATES)?,
        })
    }

    /// Enqueues the step that `inputs` holds.
    pub fn forward(&mut self, stream: &Stream, inputs: &Inputs) -> Result<()> {
        let (model, batch) = (self.model.clone(), inputs.batch());
        let mut residual = self.activations.residual(batch.rows())?;
        let mut lookup = EmbeddingOperands {
            tokens: &inputs.tokens()?,
            sampled: Some(&self.tokens),
            table: &model.weights().embedding,
            scale: model.spec().embedding_scale,
            output: &mut residual,
        };
        self.embedding.execute(stream, &mut lookup)?;

        self.run_layers(stream, batch)?;

        let mut last = self.residual(batch, Positions::Last, batch.sequences())?;
        if let Some(last_rows) = inputs.last_rows()? {
            self.embedding.select_rows(stream, &last_rows, &residual, &mut last)?;
        }
        self.activations.logits(
            stream,
            model.weights(),
            &last,
            &mut self.logits(batch.sequences())?,
        )?;
        self.sample(stream, &inputs.sampler_rows()?)
    }

    /// In decode, a dense layer is five launches, and a routed one seven.
    fn run_layers(&mut self, stream: &Stream, batch: &Batch) -> Result<()> {
        let (activations, rows) = (&mut self.activations, batch.rows());
        let layers =
            self.model.weights().layers.iter().zip(&mut self.attention).zip(&mut self.caches);
        for (index, ((layer, attention), cache)) in layers.enumerate() {
            let mut attended = activations.attended(&layer.attention, rows)?;
            let mut operands = FusedAttentionOperands {
                projections: &mut activations.enter(stream, &layer.attention, rows)?,
                transform: &layer.transform,
                cache: cache.pages_mut(),
                batch,
                settings: &layer.settings,
                output: &mut attended,
            };
            attention.execute_fused(stream, &mut operands)?;
            activations.leave(stream, &layer.attention, &attended, rows)?;

            if let FeedForward::Dense(mlp) = &layer.feed_forward {
                let activated = activations.enter(stream, mlp, rows)?;
                activations.leave(stream, mlp, &activated, rows)?;
            }
            if let (Some(routed), Some(dispatcher)) = (layer.routed(), &mut self.dispatcher) {
                dispatcher.run(stream, activations, index, routed, rows)?;
            }
        }
        Ok(())
    }

    /// Samples the first rows of the logits, one for each of `rows`.
    pub fn sample(&mut self, stream: &Stream, rows: &DeviceBuffer<SamplerRow>) -> Result<()> {
        let mut operands = SamplerOperands {
            logits: &self.logits(rows.len())?,
            vocabulary: self.limits.sampled_vocabulary,
            rows,
            tokens: &mut self.tokens.view(..rows.len())?,
            candidates: Some(&mut self.candidates.view(..rows.len() * MAX_CANDIDATES)?),
        };
        Ok(self.sampler.execute(stream, &mut operands)?)
    }

    pub fn logits(&self, sequences: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.logits, sequences, self.limits.vocabulary)
    }

    /// The final residual stream of the batch's first `sequences`, which must be all but padding.
    pub fn residual(
        &self,
        batch: &Batch,
        positions: Positions,
        sequences: usize,
    ) -> Result<DeviceBuffer<bf16>> {
        match positions {
            _ if batch.is_decode() => self.activations.residual(sequences),
            Positions::All => self.activations.residual(batch.rows()),
            Positions::Last => first_rows(&self.last_rows, sequences, self.limits.hidden_size),
        }
    }
}

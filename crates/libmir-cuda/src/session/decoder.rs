//! The launches of one step, from tokens to logits.

use libmir_models::SessionPlan;
use libmir_runtime::backend::Limits;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Embedding, EmbeddingOperands, TokenRecord};

use super::activations::{Residual, first_rows};
use super::branches::Branches;
use super::inputs::Inputs;
use super::launches::{Launches, Operation};
use super::mixers::Mixers;
use super::pool::KvPool;
use super::routing::Dispatcher;
use super::spans::SpanWriter;
use crate::error::Result;
use crate::model::{CudaModel, Entrance, Layer};
use crate::plan::sizes::activation_rows;

#[derive(Debug)]
pub(super) struct Decoder {
    model: CudaModel,
    stream: Stream,
    limits: Limits,
    embedding: Embedding,
    pub spans: SpanWriter,
    pub kv: KvPool,
    mixers: Mixers,
    pub branches: Branches,
    /// Present if any layer has experts.
    pub dispatcher: Option<Dispatcher>,
    /// In prefill, the last row of the residual stream of each sequence.
    last_rows: DeviceBuffer<bf16>,
    logits: DeviceBuffer<bf16>,
    pub launches: Launches,
}

impl Decoder {
    pub fn new(model: &CudaModel, plan: &SessionPlan) -> Result<Self> {
        let (backend, limits, widths) =
            (model.backend(), *plan.limits(), &model.footprint().widths);
        let (pool, stream) = (backend.pool(), backend.stream());
        let (sequences, rows) = (limits.max_sequences, activation_rows(&limits));
        let kv = KvPool::new(model, plan)?;
        let dispatcher =
            widths.routing.map(|it| Dispatcher::new(model, it, rows, limits.deterministic));
        Ok(Self {
            model: model.clone(),
            stream: stream.clone(),
            limits,
            embedding: Embedding::compile(backend.compiler())?,
            spans: SpanWriter::new(model, limits)?,
            mixers: Mixers::new(model, plan, &kv)?,
            kv,
            branches: Branches::new(backend, widths, rows, limits.deterministic)?,
            dispatcher: dispatcher.transpose()?,
            last_rows: pool.allocate(stream, sequences * limits.hidden_size)?,
            logits: pool.allocate(stream, sequences * limits.vocabulary)?,
            launches: Launches::default(),
        })
    }

    /// Enqueues the step that `inputs` holds, and returns each sequence's last logits. `sampled` has the
    /// tokens of the step before it.
    pub fn forward(
        &mut self,
        inputs: &Inputs,
        sampled: &DeviceBuffer<u32>,
    ) -> Result<DeviceBuffer<bf16>> {
        let (model, shape) = (self.model.clone(), inputs.shape);
        let layers = &model.weights().layers;
        self.launches.begin_step();
        let mut residual = self.embed(inputs, sampled)?;
        for (index, layer) in layers.iter().enumerate() {
            let next = layers.get(index + 1).map(|next| next.attention.entrance());
            let mut attended = self.attend(inputs, &residual, index, layer)?;
            if next.is_none() && shape.final_rows < shape.rows {
                (residual, attended) = self.narrow(inputs, &residual, &attended)?;
            }
            let middle = layer.feed_forward_entrance();
            residual = self.branches.leave(residual, &layer.attention, &attended, middle)?;
            self.launches.end(Operation::AttentionOutput(index));
            residual = self.feed_forward(residual, index, layer, next)?;
        }

        let mut last = residual.values;
        if shape.final_rows > shape.sequences {
            last = self.select_last(inputs, &last, &self.last_rows)?;
        }
        let mut logits = self.logits(shape.sequences)?;
        self.head(&last, &mut logits)?;
        self.launches.end(Operation::Logits);
        Ok(logits)
    }

    /// Runs the final norm and the head on rows of the residual stream.
    pub fn head(
        &mut self,
        rows: &DeviceBuffer<bf16>,
        logits: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let weights = self.model.weights();
        self.branches.project((rows, Some(&weights.final_norm)), &weights.head, logits)
    }

    /// What the last step left of its first `sequences`.
    pub fn logits(&self, sequences: usize) -> Result<DeviceBuffer<bf16>> {
        first_rows(&self.logits, sequences, self.limits.vocabulary)
    }

    fn embed(&mut self, inputs: &Inputs, sampled: &DeviceBuffer<u32>) -> Result<Residual<'static>> {
        let mut residual = self.branches.activations.residual(inputs.shape.rows, None)?;
        let lists = inputs.lists()?;
        let mut lookup = EmbeddingOperands {
            tokens: &lists.tokens,
            sampled: Some(sampled),
            record: Some(TokenRecord { slots: &lists.slots, token_ids: &mut self.kv.token_ids()? }),
            table: &self.model.weights().embedding,
            scale: self.model.spec().embedding_scale,
            output: &mut residual.values,
        };
        self.embedding.execute(&self.stream, &mut lookup)?;
        for (first_row, span) in &inputs.spans {
            self.spans.write(&self.stream, span, *first_row, &mut residual.values)?;
        }
        self.launches.end(Operation::Embedding);
        Ok(residual)
    }

    /// Returns the output of attention. For a few rows it is two launches.
    fn attend(
        &mut self,
        inputs: &Inputs,
        residual: &Residual,
        index: usize,
        layer: &Layer,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut heads = self.branches.enter(residual, &layer.attention)?;
        self.launches.end(Operation::Heads(index));
        let mut attended = self.branches.attended(&layer.attention, residual.rows)?;
        self.mixers.execute(
            (index, layer),
            (&mut self.kv, &inputs.batches),
            &mut heads,
            &mut attended,
        )?;
        self.launches.end(Operation::Attention(index));
        Ok(attended)
    }

    /// Keeps only each sequence's last row, of the residual stream and of `attended`.
    fn narrow(
        &self,
        inputs: &Inputs,
        residual: &Residual,
        attended: &DeviceBuffer<bf16>,
    ) -> Result<(Residual<'static>, DeviceBuffer<bf16>)> {
        let activations = &self.branches.activations;
        let last = self.select_last(inputs, &residual.values, &self.last_rows)?;
        let mut narrow = activations.residual(inputs.shape.sequences, None)?;
        self.stream.copy(&last, &mut narrow.values)?;
        // Attention has used up the queries, keys and values.
        Ok((narrow, self.select_last(inputs, attended, &activations.projected)?))
    }

    /// Copies each sequence's last row of `values` to the start of `room`.
    fn select_last(
        &self,
        inputs: &Inputs,
        values: &DeviceBuffer<bf16>,
        room: &DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut last = first_rows(room, inputs.shape.sequences, values.len() / inputs.shape.rows)?;
        self.embedding.select_rows(&self.stream, &inputs.lists()?.last_rows, values, &mut last)?;
        Ok(last)
    }

    /// For one row an MLP is two launches, and experts are three. An MLP beside experts starts between
    /// them and their router, so that their weights load meanwhile.
    fn feed_forward<'a>(
        &mut self,
        mut residual: Residual<'a>,
        index: usize,
        layer: &Layer,
        next: Option<Entrance<'a>>,
    ) -> Result<Residual<'a>> {
        let Self { branches, dispatcher, launches, .. } = self;
        let mut experts = None;
        if let Some((routed, dispatcher)) = layer.routed.as_ref().zip(dispatcher.as_mut()) {
            experts = Some((dispatcher.score(branches, &residual, index, routed)?, dispatcher));
            launches.end(Operation::Router(index));
        }
        let mut begun = None;
        if let Some(mlp) = &layer.mlp {
            begun = Some((mlp, branches.enter(&residual, mlp)?));
            launches.end(Operation::GateUp(index));
        }
        if let Some((mut scored, dispatcher)) = experts {
            if let Some((mlp, activated)) = begun.take_if(|_| scored.is_normed_apart()) {
                scored.beside = Some(branches.set_aside(&residual, mlp, &activated)?);
                launches.end(Operation::Down(index));
            } else if let Some((_, activated)) = &mut begun {
                dispatcher.weigh_shared(branches, &residual, &scored, activated)?;
                launches.end(Operation::SharedGate(index));
            }
            residual =
                dispatcher.run(branches, residual, &scored, next.filter(|_| begun.is_none()))?;
            launches.end(Operation::Experts(index));
        }
        if let Some((mlp, activated)) = begun {
            residual = branches.leave(residual, mlp, &activated, next)?;
            launches.end(Operation::Down(index));
        }
        Ok(residual)
    }
}

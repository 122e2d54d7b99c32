//! The launches of one step, from tokens to logits.

use libmir_models::SessionPlan;
use libmir_runtime::backend::Limits;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Embedding, EmbeddingOperands, RmsNorm, TokenRecord};

use super::activations::{Residual, first_rows};
use super::branches::Branches;
use super::inputs::Inputs;
use super::launches::{Launches, Operation};
use super::layer_inputs::OwnInputs;
use super::mixers::{Mixers, Room};
use super::pool::KvPool;
use super::routing::Dispatcher;
use super::spans::SpanWriter;
use crate::error::Result;
use crate::model::{Branch, CudaModel, Entrance, Layer};
use crate::plan::sizes::activation_rows;

#[derive(Debug)]
pub(super) struct Decoder {
    model: CudaModel,
    stream: Stream,
    limits: Limits,
    embedding: Embedding,
    norm: RmsNorm,
    own_inputs: Option<OwnInputs>,
    pub spans: SpanWriter,
    pub kv: KvPool,
    mixers: Mixers,
    pub branches: Branches,
    /// Present if any layer has experts.
    pub dispatcher: Option<Dispatcher>,
    /// In prefill, the last row of each sequence, of the residual stream or of any other buffer.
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
        let own_inputs =
            model.weights().layer_inputs.as_ref().map(|it| OwnInputs::new(backend, it, rows));
        Ok(Self {
            model: model.clone(),
            stream: stream.clone(),
            limits,
            embedding: Embedding::compile(backend.compiler())?,
            norm: RmsNorm::compile(backend.compiler())?,
            own_inputs: own_inputs.transpose()?,
            spans: SpanWriter::new(model, limits)?,
            mixers: Mixers::new(model, plan, &kv)?,
            kv,
            branches: Branches::new(backend, widths, rows, limits.deterministic)?,
            dispatcher: dispatcher.transpose()?,
            last_rows: pool.allocate(stream, sequences * widths.attended.max(widths.projected))?,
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
        let (layers, last_writer) = (&model.weights().layers, model.footprint().last_writer());
        self.launches.begin_step();
        let mut residual = self.embed(inputs, sampled)?;
        for (index, layer) in layers.iter().enumerate() {
            let mut attended = self.attend(inputs, &residual, index, layer)?;
            if index == last_writer && shape.final_rows < shape.rows {
                (residual, attended) = self.narrow(inputs, &residual, &attended)?;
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
            if let Some(branch) = &layer.input_branch {
                residual = self.take_own_input(inputs, residual, (index, branch), next)?;
            }
        }

        let mut last = residual.values;
        if shape.final_rows > shape.sequences {
            last = self.select_last(inputs, &last)?;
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
        let (weights, activations) = (self.model.weights(), &self.branches.activations);
        let (mut residual, lists) =
            (activations.residual(inputs.shape.rows, None)?, inputs.lists()?);
        let mut unnormed = activations.unnormed(residual.rows)?;
        let mut lookup = EmbeddingOperands {
            tokens: &lists.tokens,
            sampled: Some(sampled),
            record: Some(TokenRecord { slots: &lists.slots, token_ids: &mut self.kv.token_ids()? }),
            table: &weights.embedding,
            scale: self.model.spec().embedding_scale,
            output: if weights.embedding_norm.is_some() {
                &mut unnormed
            } else {
                &mut residual.values
            },
        };
        self.embedding.execute(&self.stream, &mut lookup)?;
        if let Some(norm) = &weights.embedding_norm {
            self.norm.execute(&self.stream, &unnormed, norm, &mut residual.values)?;
        }
        for (first_row, span) in &inputs.spans {
            self.spans.write(&self.stream, span, *first_row, &mut residual.values)?;
        }
        self.launches.end(Operation::Embedding);
        if let Some((own, weights)) = self.own_inputs.as_ref().zip(weights.layer_inputs.as_ref()) {
            own.make(weights, (inputs, sampled), &residual, &mut self.branches)?;
            self.launches.end(Operation::LayerInputs);
        }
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
        let Self { kv, branches, launches, .. } = self;
        let mut heads = branches.enter(residual, &layer.attention)?;
        launches.end(Operation::Heads(index));
        let batches =
            if residual.rows < inputs.shape.rows { &inputs.narrowed } else { &inputs.batches };
        self.mixers.execute((index, layer), Room { kv, batches, branches, launches }, &mut heads)
    }

    fn take_own_input<'a>(
        &mut self,
        inputs: &Inputs,
        residual: Residual<'a>,
        (index, branch): (usize, &Branch),
        next: Option<Entrance<'a>>,
    ) -> Result<Residual<'a>> {
        let Some(own_inputs) = &self.own_inputs else { return Ok(residual) };
        let mut own = own_inputs.of_layer(index, inputs.shape.rows)?;
        if residual.rows < inputs.shape.rows {
            own = self.select_last(inputs, &own)?;
        }
        self.branches.project((&residual.values, None), &branch.input, &mut own)?;
        let residual = self.branches.leave(residual, branch, &own, next)?;
        self.launches.end(Operation::InputBranch(index));
        Ok(residual)
    }

    /// Keeps only each sequence's last row, of the residual stream and of `attended`.
    fn narrow(
        &self,
        inputs: &Inputs,
        residual: &Residual,
        attended: &DeviceBuffer<bf16>,
    ) -> Result<(Residual<'static>, DeviceBuffer<bf16>)> {
        let mut narrow = self.branches.activations.residual(inputs.shape.sequences, None)?;
        self.stream.copy(&self.select_last(inputs, &residual.values)?, &mut narrow.values)?;
        Ok((narrow, self.select_last(inputs, attended)?))
    }

    /// Copies each sequence's last row of `values`, over the last such copy.
    fn select_last(
        &self,
        inputs: &Inputs,
        values: &DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let mut last =
            first_rows(&self.last_rows, inputs.shape.sequences, values.len() / inputs.shape.rows)?;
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

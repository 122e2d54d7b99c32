//! The kernels of a step, from its inputs to its choices.

use std::sync::Arc;

use libmir_models::SessionPlan;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::TokenRecord;

use super::choice::{Choices, Chooser};
use super::decoder::{Decoder, Pass, Tokens};
use super::drafter::{DeviceDrafter, Learned, Lookup, Observer, Placer, StepRows};
use super::inputs::Inputs;
use super::launches::Operation;
use super::mixers::Purpose;
use super::peers::Peers;
use super::pool::KvPool;
use super::spans::SpanWriter;
use crate::error::Result;
use crate::model::CudaModel;

#[derive(Debug)]
pub(super) struct Runner {
    stream: Stream,
    pub kv: KvPool,
    pub spans: SpanWriter,
    pub decoder: Decoder,
    drafter: Box<dyn DeviceDrafter>,
    placer: Placer,
    pub chooser: Chooser,
}

impl Runner {
    /// Without a `drafter`, it takes the model's, or else lookup.
    pub fn new(
        model: &CudaModel,
        plan: &SessionPlan,
        drafter: Option<Box<dyn DeviceDrafter>>,
        peers: Option<Arc<Peers>>,
    ) -> Result<Self> {
        let (backend, kv) = (model.backend(), KvPool::new(model, plan)?);
        Ok(Self {
            stream: backend.stream().clone(),
            spans: SpanWriter::new(model, *plan.limits())?,
            decoder: Decoder::new(model, plan, (&kv, 0), peers.clone())?,
            drafter: match (drafter, model.drafter()) {
                (Some(drafter), _) => drafter,
                (_, Some(own)) => Box::new(Learned::new(&own, model, plan, &kv, peers.clone())?),
                _ => Box::new(Lookup::new(backend, plan.limits())?),
            },
            placer: Placer::new(model, peers)?,
            chooser: Chooser::new(backend, plan.limits())?,
            kv,
        })
    }

    /// Enqueues the step as far as its logits. `sampled` has the tokens of the step before it.
    pub fn forward(&mut self, inputs: &Inputs, sampled: &DeviceBuffer<u32>) -> Result<()> {
        self.decoder.launches.begin_step();
        self.draft(inputs, sampled, &mut |_| Ok(()))?;
        let Self { stream, kv, decoder, drafter, .. } = self;
        let (shape, lists) = (inputs.shape, inputs.lists()?);
        decoder.launches.end(Operation::Drafting);

        if let Some((adapting, own)) =
            decoder.branches.adapting.as_mut().zip(inputs.adapters.as_ref())
        {
            adapting.step.clone_from(&own.uploaded);
        }
        let tokens = Tokens { ids: &lists.tokens, sampled };
        let mut residual = decoder.embed(
            tokens,
            Some(TokenRecord { slots: &lists.slots, token_ids: &mut kv.token_ids()? }),
        )?;
        for (first_row, span) in &inputs.spans {
            self.spans.write(stream, span, *first_row, &mut residual.values)?;
        }
        decoder.launches.end(Operation::Embedding);
        decoder.deal(tokens, &inputs.spans, &residual)?;

        let narrowing =
            (shape.final_rows < shape.rows).then(|| (&lists.tail_rows, inputs.tail_batches()));
        let pass = Pass { narrowing, ..Pass::new(kv, &inputs.batches, Purpose::Step) };
        let last_tap = decoder.model.footprint().needs.and_then(|it| it.last_tap);
        let tap = |layers, rows: &DeviceBuffer<bf16>| match last_tap >= Some(layers) {
            true => drafter.tap(layers, rows),
            false => Ok(()),
        };
        let mut last = decoder.run(pass, (residual, None), tap)?;
        if shape.final_rows > shape.choices {
            last = decoder.select(&lists.tail_rows, (&last, shape.rows))?;
        }
        match shape.is_greedy_rank {
            true => decoder.propose(&last, shape.choices),
            false => decoder.head(&last, &mut decoder.logits(shape.choices)?),
        }?;
        decoder.launches.end(Operation::Logits);

        drafter.learn(StepRows { kv, batches: &inputs.batches }, tokens)?;
        decoder.launches.end(Operation::DrafterMemory);
        Ok(())
    }

    /// Enqueues the rest: the choices, and what the layers keep of the rows that stand.
    pub fn conclude(&mut self, inputs: &Inputs, choices: &mut Choices) -> Result<()> {
        let Self { stream, kv, decoder, .. } = self;
        let shape = inputs.shape;
        if shape.is_greedy_rank {
            let mut chosen = choices.chosen(shape.has_drafts()).view(..shape.choices)?;
            decoder.branches.peers()?.decide(&mut chosen)?;
        } else {
            let logits = decoder.logits(shape.choices)?;
            self.chooser.choose(stream, &logits, inputs, &kv.token_ids()?, choices)?;
        }
        let accepted = choices.accepted.view(..shape.sequences)?;
        if shape.has_drafts() {
            self.chooser.judge(stream, inputs, choices)?;
        }
        decoder.accept(kv, &inputs.batches, &accepted)?;
        self.drafter.settle(StepRows { kv, batches: &inputs.batches }, &accepted)?;
        decoder.launches.end(Operation::Sampling);
        Ok(())
    }

    /// Enqueues the making of the step's own drafts, which join its tokens. `observe` gets each pass's logits.
    pub fn draft(
        &mut self,
        inputs: &Inputs,
        sampled: &DeviceBuffer<u32>,
        observe: Observer,
    ) -> Result<()> {
        if inputs.shape.passes == 0 {
            return Ok(());
        }
        let lists = inputs.lists()?;
        let tails = StepRows { kv: &mut self.kv, batches: inputs.tail_batches() };
        let mut slots = self.placer.slots(inputs.shape, &lists, observe);
        self.drafter.guess(tails, Tokens { ids: &lists.tail_tokens, sampled }, &mut slots)
    }
}

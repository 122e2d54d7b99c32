//! Keeps a step's copies off the stream of its kernels.
//!
//! A copy between two graphs leaves the GPU idle while its engines hand over to each other. So steps
//! take two lanes in turn, each with a stream and buffers of its own: one lane sends its results and
//! fetches its next inputs while the other's kernels run.

use std::time::{Duration, Instant};

use libmir_runtime::backend::{Limits, TokenMask};
use mircuda::{Event, Stream};

use super::choice::Choices;
use super::graphs::Graphs;
use super::inputs::Inputs;
use super::mailbox::{Mailbox, Wanted};
use super::shape::Shape;
use crate::error::Result;
use crate::model::CudaModel;
use crate::plan::sizes::LANES;

/// The last step's lane, and the next one's.
#[derive(Debug)]
pub(super) struct Lanes([Box<Lane>; LANES]);

impl Lanes {
    pub fn new(model: &CudaModel, limits: &Limits) -> Result<Self> {
        Ok(Self([Lane::new(model, limits)?.into(), Lane::new(model, limits)?.into()]))
    }

    pub fn last(&self) -> &Lane {
        &self.0[0]
    }

    pub fn last_mut(&mut self) -> &mut Lane {
        &mut self.0[0]
    }

    /// Makes the next step capture its graph anew, if it has this shape.
    pub fn forget_next_graph(&mut self, shape: Shape) {
        self.0[1].graphs.forget(shape);
    }

    /// Has `upload` enqueue the next step's inputs, on the stream that it is given.
    pub fn upload(
        &mut self,
        upload: impl FnOnce(&mut Inputs, &Stream) -> Result<()>,
    ) -> Result<()> {
        let Lane { inputs, transfers, .. } = &mut *self.0[1];
        upload(inputs, transfers)
    }

    /// Runs that step on `stream`. `forward` enqueues its kernels, from its inputs and the last step's
    /// choices to its own. If that fails, the last step stays the last. Any `start` is recorded ahead of them.
    ///
    /// The lane's copies do not wait for those kernels until [`Lane::work`] or [`Lane::hand_back`] follows,
    /// so that masks can arrive while they run.
    pub fn run(
        &mut self,
        stream: &Stream,
        start: Option<&Event>,
        forward: impl FnOnce(&Inputs, &Choices, &mut Choices) -> Result<()>,
    ) -> Result<()> {
        let [last, next] = &mut self.0;
        next.hand_over(stream)?;
        let forward = |inputs: &Inputs, own: &mut Choices| forward(inputs, &last.choices, own);
        let rewound = next.inputs.rewind(stream, &last.choices.rejected);
        if let Err(error) = rewound.and_then(|()| next.launch(stream, start, forward)) {
            return next.hand_back(stream).and(Err(error));
        }
        self.0.swap(0, 1);
        Ok(())
    }

    /// Lets `work` use the inputs of that step and the last one's choices, and runs no step.
    pub fn look_ahead<T>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&Inputs, &Choices) -> Result<T>,
    ) -> Result<T> {
        let [last, next] = &mut self.0;
        next.work(stream, |Lane { inputs, .. }| {
            inputs.rewind(stream, &last.choices.rejected)?;
            work(inputs, &last.choices)
        })
    }
}

#[derive(Debug)]
pub(super) struct Lane {
    transfers: Stream,
    handover: Event,
    pub inputs: Inputs,
    pub choices: Choices,
    graphs: Graphs,
    /// What the host took to enqueue its last step's kernels, unless they were a graph.
    pub launch_time: Duration,
}

impl Lane {
    fn new(model: &CudaModel, limits: &Limits) -> Result<Self> {
        let backend = model.backend();
        Ok(Self {
            transfers: Stream::new(backend.context())?,
            handover: Event::new(backend.context())?,
            inputs: Inputs::new(model, limits)?,
            choices: Choices::new(backend, limits)?,
            graphs: Graphs::default(),
            launch_time: Duration::ZERO,
        })
    }

    /// Puts what `enqueue` adds to `stream` after the lane's copies so far, and before its later ones.
    pub fn work<T>(
        &mut self,
        stream: &Stream,
        enqueue: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.hand_over(stream)?;
        let outcome = enqueue(self);
        self.hand_back(stream).and(outcome)
    }

    fn hand_over(&self, stream: &Stream) -> Result<()> {
        self.transfers.record(&self.handover)?;
        Ok(stream.wait(&self.handover)?)
    }

    /// Puts the lane's later copies after all that `stream` holds.
    pub fn hand_back(&self, stream: &Stream) -> Result<()> {
        stream.record(&self.handover)?;
        Ok(self.transfers.wait(&self.handover)?)
    }

    pub fn upload_masks(&mut self, masks: &[&TokenMask]) -> Result<()> {
        self.inputs.adjustments.upload_masks(&self.transfers, masks)
    }

    /// Enqueues the copy of its choices to the host.
    pub fn post(&self, mailbox: &mut Mailbox, wanted: &[Wanted]) -> Result<()> {
        mailbox.post_choices(&self.transfers, &self.choices, wanted)
    }

    /// Spans differ in each step, even where they have one row, so they take no graph.
    fn launch(
        &mut self,
        stream: &Stream,
        start: Option<&Event>,
        forward: impl FnOnce(&Inputs, &mut Choices) -> Result<()>,
    ) -> Result<()> {
        let Self { inputs, choices, graphs, launch_time, .. } = self;
        let begin = || start.map_or(Ok(()), |event| stream.record(event));
        if !inputs.spans.is_empty() || !graphs.is_worth_one(inputs.shape) {
            let started = Instant::now();
            begin()?;
            return forward(inputs, choices).map(|()| *launch_time = started.elapsed());
        }
        *launch_time = Duration::ZERO;
        let graph = graphs.get(inputs.shape, || stream.capture(|_| forward(inputs, choices)))?;
        begin()?;
        Ok(graph.launch(stream)?)
    }
}

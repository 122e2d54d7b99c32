//! A session, and the step that all its ways of running share.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use libmir_runtime::SessionOptions;
use libmir_runtime::backend::{
    Candidate, LastStep, Limits, SamplingLogits, SequenceStep, Step, StepOutput, WeightUser,
};
use mircuda::{DeviceBuffer, Event, Stream, bf16};
use mircuda_ops::{SamplerRow, StagedBuffer};

use super::adjustments::Adjustments;
use super::drafter::DeviceDrafter;
use super::entry::Entry;
use super::lane::{Lane, Lanes};
use super::mailbox::{Mailbox, Wanted};
use super::peers::Peers;
use super::reports::Reporter;
use super::runner::Runner;
use super::shape::{Shape, bucket};
use crate::collective::DeviceCollective;
use crate::error::{Error, Result};
use crate::model::CudaModel;
use crate::plan::sizes::LANES;
use crate::sampling;

/// A model with a KV pool of its own. The caller hands out the page numbers.
///
/// Its own methods run one sequence and leave the results on the device. As an
/// [`Executor`](libmir_runtime::backend::Executor) it runs batches and reads them back. Either way a
/// decode step without spans is one CUDA graph, with any drafts and their making, and nothing waits for the
/// device unless it says so. With penalties, biases, masks or log-probabilities, tokens are chosen behind the graph.
///
/// The content of an [`EmbeddingSpan`](libmir_runtime::backend::EmbeddingSpan) is one of:
///
/// - values on the host, which are rounded to BF16;
/// - a `DeviceBuffer<bf16>`, as the work enqueued before the step leaves it, on any stream;
/// - an [`Image`](libmir_models::Image), if the model has a vision tower.
///
/// [New weights](libmir_runtime::backend::WeightUpdate::from_device) on the device are a `DeviceBuffer` of `bf16`,
/// `f16` or `f32`, likewise.
#[derive(Debug)]
pub struct CudaModelSession {
    pub(super) model: CudaModel,
    pub(super) stream: Stream,
    pub(super) limits: Limits,
    pub(super) lanes: Lanes,
    pub(super) runner: Runner,
    pub(super) reporter: Reporter,
    /// The last step's sequences, their lengths, what is read back for them, and views of their results.
    pub(super) last_step: LastStep,
    lengths: Vec<usize>,
    pub(super) wanted: Vec<Wanted>,
    logits: DeviceBuffer<bf16>,
    sampled: DeviceBuffer<u32>,
    resampling: StagedBuffer<SamplerRow>,
    pub(super) unread: VecDeque<Mailbox>,
    /// The number of masks that the last step awaits.
    pub(super) awaited_masks: Option<usize>,
    spare_mailboxes: Vec<Mailbox>,
    _user: Option<WeightUser>,
}

/// The session of a mixture-of-experts model is the same type.
pub type CudaMoeModelSession = CudaModelSession;

impl CudaModelSession {
    /// Allocates the KV pool and all scratch memory. Steps allocate no device memory, but for one
    /// buffer when the first span of values on the host arrives.
    pub fn new(model: &CudaModel, options: SessionOptions) -> Result<Self> {
        Self::open(model, options, None, None)
    }

    /// The same with a `drafter` of your own, for a whole model whose checkpoint has none.
    pub fn with_drafter(
        model: &CudaModel,
        options: SessionOptions,
        drafter: impl DeviceDrafter + 'static,
    ) -> Result<Self> {
        Self::open(&model.serving(drafter.needs())?, options, Some(Box::new(drafter)), None)
    }

    /// A session of one rank's [part](libmir_models::Checkpoint::part) of a model, with that rank's end of a
    /// collective. All ranks must take the same options and make the same calls, and all get the same results.
    ///
    /// After a step in which every sequence has [`SamplingLogits::None`], there are no [logits](Self::logits).
    pub fn of_rank(
        model: &CudaModel,
        options: SessionOptions,
        collective: DeviceCollective,
    ) -> Result<Self> {
        Self::open(model, options, None, Some(collective))
    }

    fn open(
        model: &CudaModel,
        options: SessionOptions,
        drafter: Option<Box<dyn DeviceDrafter>>,
        collective: Option<DeviceCollective>,
    ) -> Result<Self> {
        let backend = model.backend();
        let (pool, stream) = (backend.pool(), backend.stream());
        let plan = model.footprint().session(&options)?;
        let limits = plan.limits().with_late_masks();
        backend.check_room(
            plan.pool_bytes().saturating_add(model.footprint().scratch_bytes(&limits)?),
        )?;
        let peers = model.spec().part().map(|part| {
            Peers::new(backend, (part, collective.ok_or(Error::LonePart)?), &limits).map(Arc::new)
        });
        let (runner, lanes) =
            (Runner::new(model, &plan, drafter, peers.transpose()?)?, Lanes::new(model, &limits)?);
        Ok(Self {
            model: model.clone(),
            stream: stream.clone(),
            limits,
            reporter: Reporter::new(model, limits, runner.chooser.spare_logits.view(..)?)?,
            last_step: LastStep::new(),
            lengths: Vec::new(),
            wanted: Vec::new(),
            logits: runner.decoder.logits(0)?,
            sampled: lanes.last().choices.tokens.view(..0)?,
            lanes,
            runner,
            resampling: StagedBuffer::new(pool, stream, limits.max_sequences)?,
            unread: VecDeque::new(),
            awaited_masks: None,
            spare_mailboxes: Vec::new(),
            _user: model.add_user(),
        })
    }

    /// Captures and runs the graphs of every batch size, so that no later step without drafts pauses or takes
    /// memory for that.
    ///
    /// It touches no KV page, but the last step's logits and tokens are lost.
    pub fn warm_up(&mut self) -> Result<()> {
        self.check_no_masks_awaited()?;
        self.remember(&[])?;
        let most = self.limits.max_sequences;
        for bucket in (1..=most).map(|size| bucket(size, most)).collect::<BTreeSet<_>>() {
            let [adjusted, plain] = [true, false].map(|it| Shape::uniform(bucket, it));
            let greedy = self.model.spec().part().map(|_| Shape { is_greedy_rank: true, ..plain });
            for shape in [adjusted, plain].into_iter().chain(greedy).flat_map(|it| [it; LANES]) {
                self.launch((&Step::new(&[]), &[]), shape, None)?;
            }
        }
        self.model.backend().synchronize()
    }

    /// The last step's logits, `[sequences, vocabulary]`, softcapped where the model says so. A sequence
    /// has one more row for each of its drafts.
    pub fn logits(&self) -> &DeviceBuffer<bf16> {
        &self.logits
    }

    /// The token sampled last for each of the last step's sequences. It is
    /// [`NO_TOKEN`](libmir_runtime::backend::NO_TOKEN) where the logits held NaN.
    pub fn sampled(&self) -> &DeviceBuffer<u32> {
        &self.sampled
    }

    /// Samples the last logits anew, with no penalty or mask, and returns [`sampled`](Self::sampled).
    /// Fails after a step with drafts.
    pub fn sample(&mut self, policy: SamplingLogits) -> Result<&DeviceBuffer<u32>> {
        self.check_no_masks_awaited()?;
        let shape = self.lanes.last().inputs.shape;
        if self.lengths.is_empty() || shape.has_drafts() || shape.is_greedy_rank {
            return Err(Error::NoLogits);
        }
        let rows = self.lengths.iter().map(|&length| sampling::sampler_row(policy, length));
        let rows = self.resampling.write(&self.stream, &rows.collect::<Result<Vec<_>>>()?)?;
        self.lanes.last_mut().work(&self.stream, |lane| {
            self.runner.chooser.sample(
                &self.stream,
                &self.logits,
                &rows,
                (&mut self.sampled, &mut lane.choices),
            )
        })?;
        let candidates = sampling::candidate_count(policy, self.limits.sampled_vocabulary);
        self.wanted.fill(Wanted { drafts: 0, candidates, log_probabilities: None });
        Ok(&self.sampled)
    }

    /// Waits for the candidates that [`SamplingLogits::TopK`] last asked for: a list for each
    /// sequence, best first.
    pub fn read_candidates(&mut self) -> Result<Vec<Vec<Candidate>>> {
        let mut mailbox = self.take_mailbox()?;
        (mailbox.step, mailbox.launch_time) = (self.last_step.number(), None);
        self.lanes.last().post(&mut mailbox, &self.wanted)?;
        Ok(self.collect(mailbox)?.candidates)
    }

    /// Waits for the experts that the last step's rows chose: `[rows, selections]` for each routed
    /// layer. Unless a prompt's step read back all positions, layers from the last that keeps keys
    /// or a state have only each sequence's last row and drafts. It is a diagnostic; running a model never needs it.
    pub fn read_routing(&self) -> Result<Vec<Vec<u32>>> {
        let (shape, layers) = (self.lanes.last().inputs.shape, &self.model.weights().layers);
        let rows = |layer| match layer >= self.model.footprint().last_writer() {
            _ if shape.is_short() => self.choices(),
            true => shape.final_rows,
            false => shape.rows,
        };
        self.runner.decoder.dispatcher.as_ref().map_or(Ok(Vec::new()), |it| it.read(layers, rows))
    }

    /// Any `start` is recorded ahead of its kernels.
    pub(super) fn run(&mut self, step: &Step, start: Option<&Event>) -> Result<()> {
        let (entries, shape) = self.check(step)?;
        self.launch((step, &entries), shape, start)?;
        self.remember(step.sequences)
    }

    pub(super) fn check<'a>(&self, step: &Step<'a>) -> Result<(Vec<Entry<'a>>, Shape)> {
        self.check_no_masks_awaited()?;
        self.limits.check_step(step)?;
        step.spans().try_for_each(|span| self.runner.spans.check(&self.stream, span))?;
        let entries = Entry::all(step.sequences, &self.last_step, &self.limits)?;
        let is_adjusted = step.has_late_masks || entries.iter().any(Adjustments::are_wanted_by);
        Ok((entries, Shape::of(step, &self.limits, self.model.footprint(), is_adjusted)))
    }

    /// Uploads a checked step, padded to `shape`, and enqueues its kernels.
    fn launch(
        &mut self,
        (step, entries): (&Step, &[Entry]),
        shape: Shape,
        start: Option<&Event>,
    ) -> Result<()> {
        let Self { stream, lanes, runner, .. } = self;
        lanes.upload(|inputs, transfers| inputs.upload(transfers, step, entries, shape))?;
        runner.kv.copy(step.copies.iter().copied())?;
        lanes.run(stream, start, |inputs, previous, choices| {
            runner.forward(inputs, &previous.tokens)?;
            if shape.is_adjusted { Ok(()) } else { runner.conclude(inputs, choices) }
        })?;
        match (shape.is_adjusted, step.has_late_masks) {
            (false, _) => lanes.last().hand_back(stream),
            (true, false) => self.choose_adjusted(),
            (true, true) => Ok(()),
        }
    }

    /// Enqueues the end of the last step, which was adjusted.
    pub(super) fn choose_adjusted(&mut self) -> Result<()> {
        let Self { stream, lanes, runner, .. } = self;
        lanes
            .last_mut()
            .work(stream, |Lane { inputs, choices, .. }| runner.conclude(inputs, choices))
    }

    fn check_no_masks_awaited(&self) -> Result<()> {
        self.awaited_masks.map_or(Ok(()), |_| Err(libmir_runtime::Error::MasksAwaited.into()))
    }

    pub(super) fn remember(&mut self, sequences: &[SequenceStep]) -> Result<()> {
        let vocabulary = self.limits.sampled_vocabulary;
        self.last_step.record(sequences);
        self.lengths.clear();
        self.lengths.extend(sequences.iter().map(|sequence| sequence.table.token_count()));
        self.wanted.clear();
        self.wanted.extend(sequences.iter().map(|sequence| Wanted::by(sequence, vocabulary)));
        let has_logits = !self.lanes.last().inputs.shape.is_greedy_rank;
        self.logits = self.runner.decoder.logits(if has_logits { self.choices() } else { 0 })?;
        self.sampled = self.lanes.last().choices.tokens.view(..sequences.len())?;
        Ok(())
    }

    /// The rows of the last step that chose a token.
    fn choices(&self) -> usize {
        self.wanted.iter().map(|it| 1 + it.drafts).sum()
    }

    pub(super) fn take_mailbox(&mut self) -> Result<Mailbox> {
        let spare = self.spare_mailboxes.pop();
        spare.map_or_else(|| Mailbox::new(self.stream.context(), &self.limits), Ok)
    }

    pub(super) fn collect(&mut self, mut mailbox: Mailbox) -> Result<StepOutput> {
        let output = mailbox.collect();
        if let Some(output) = output.as_ref().ok().filter(|it| !it.accepted.is_empty()) {
            self.last_step.settle(mailbox.step, |index| output.accepted[index].len());
        }
        mailbox.reports.clear();
        self.spare_mailboxes.push(mailbox);
        output
    }
}

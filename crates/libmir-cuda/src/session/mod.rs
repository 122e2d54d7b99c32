mod activations;
mod attention;
mod capacity;
mod choice;
mod decoder;
mod encoder;
mod executor;
mod extras;
mod inputs;
mod lane;
mod profile;
mod readback;
mod routing;
mod sequence;
mod spans;

use std::collections::{BTreeSet, VecDeque};

use decoder::Decoder;
pub use encoder::CudaImageEncoder;
use lane::{LANES, Lanes};
use libmir_runtime::SessionOptions;
use libmir_runtime::backend::{Candidate, Limits, SamplingLogits, Step};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{SamplerRow, StagedBuffer};
pub use profile::KernelProfile;
use readback::{Mailbox, Wanted};
use rustc_hash::FxHashMap;

use crate::{CudaModel, Error, PagedKvCache, Result, sampling};

/// A model with a KV pool of its own. The caller hands out the page numbers.
///
/// Its own methods run one sequence and leave the results on the device. As an
/// [`Executor`](libmir_runtime::backend::Executor) it runs batches and reads them back. Either way a
/// decode step without spans is one CUDA graph, and nothing waits for the device unless it says so.
///
/// The content of an [`EmbeddingSpan`](libmir_runtime::backend::EmbeddingSpan) is one of:
///
/// - values on the host, which are rounded to BF16;
/// - a `DeviceBuffer<bf16>`, which must be written before the step, or on the back end's stream;
/// - an [`Image`](libmir_models::Image), if the model has a vision tower.
#[derive(Debug)]
pub struct CudaModelSession {
    model: CudaModel,
    stream: Stream,
    limits: Limits,
    lanes: Lanes,
    decoder: Decoder,
    /// The last step's sequences: their rows by id, their lengths, what is read back for them, and
    /// views of their results.
    rows: FxHashMap<u128, u32>,
    lengths: Vec<usize>,
    wanted: Vec<Wanted>,
    logits: DeviceBuffer<bf16>,
    sampled: DeviceBuffer<u32>,
    resampling: StagedBuffer<SamplerRow>,
    unread: VecDeque<Mailbox>,
    spare_mailboxes: Vec<Mailbox>,
}

/// The session of a mixture-of-experts model is the same type.
pub type CudaMoeModelSession = CudaModelSession;

impl CudaModelSession {
    /// Allocates the KV pool and all scratch memory. Steps allocate no device memory, but for one
    /// buffer when the first span of values on the host arrives.
    pub fn new(model: &CudaModel, options: SessionOptions) -> Result<Self> {
        let backend = model.backend();
        let (pool, stream) = (backend.pool(), backend.stream());
        let limits = model.limits(&options)?;
        model.check_room(&limits)?;
        let (decoder, lanes) = (Decoder::new(model, limits)?, Lanes::new(backend, &limits)?);
        Ok(Self {
            model: model.clone(),
            stream: stream.clone(),
            limits,
            rows: FxHashMap::default(),
            lengths: Vec::new(),
            wanted: Vec::new(),
            logits: decoder.logits(0)?,
            sampled: lanes.last().choices.tokens.view(..0)?,
            lanes,
            decoder,
            resampling: StagedBuffer::new(pool, stream, limits.max_sequences)?,
            unread: VecDeque::new(),
            spare_mailboxes: Vec::new(),
        })
    }

    /// Captures and runs the graphs of every batch size, so that no later step pauses or takes memory
    /// for that.
    ///
    /// It touches no KV page, but the last step's logits and tokens are lost.
    pub fn warm_up(&mut self) -> Result<()> {
        self.remember(&Step::new(&[]))?;
        let most = self.limits.max_sequences;
        for bucket in (1..=most).map(|size| inputs::bucket(size, most)).collect::<BTreeSet<_>>() {
            for has_extras in [[true; LANES], [false; LANES]].concat() {
                self.lanes.run(&self.stream, &mut self.decoder, |inputs, transfers| {
                    inputs.upload_padding(transfers, bucket, has_extras)
                })?;
            }
        }
        self.model.backend().synchronize()
    }

    /// The last step's logits, `[sequences, vocabulary]`, softcapped where the model says so.
    pub fn logits(&self) -> &DeviceBuffer<bf16> {
        &self.logits
    }

    /// The token sampled last for each of the last step's sequences. It is
    /// [`NO_TOKEN`](libmir_runtime::backend::NO_TOKEN) where the logits held NaN.
    pub fn sampled(&self) -> &DeviceBuffer<u32> {
        &self.sampled
    }

    /// Samples the last logits anew, with no penalty or mask, and returns [`sampled`](Self::sampled).
    pub fn sample(&mut self, policy: SamplingLogits) -> Result<&DeviceBuffer<u32>> {
        if self.lengths.is_empty() {
            return Err(Error::NoLogits);
        }
        let rows = self.lengths.iter().map(|&length| sampling::sampler_row(policy, length));
        let rows = self.resampling.write(&self.stream, &rows.collect::<Result<Vec<_>>>()?)?;
        self.lanes.last_mut().work(&self.stream, |lane| {
            self.decoder.chooser.sample(&self.stream, &self.logits, &rows, &mut lane.choices)
        })?;
        let candidates = sampling::candidate_count(policy, self.limits.sampled_vocabulary);
        self.wanted.fill(Wanted { candidates, log_probabilities: None });
        Ok(&self.sampled)
    }

    /// Waits for the candidates that [`SamplingLogits::TopK`] last asked for: a list for each
    /// sequence, best first.
    pub fn read_candidates(&mut self) -> Result<Vec<Vec<Candidate>>> {
        let mut mailbox = self.take_mailbox()?;
        self.lanes.last().post(&mut mailbox, &self.wanted)?;
        Ok(self.collect(mailbox)?.candidates)
    }

    /// Waits for the experts that the last step's rows chose: `[rows, selections]` for each routed
    /// layer. Unless a prompt's step read back all positions, the model's last layer has only each
    /// sequence's last row. It is a diagnostic; running a model never needs it.
    pub fn read_routing(&self) -> Result<Vec<Vec<u32>>> {
        let inputs = &self.lanes.last().inputs;
        let last = self.model.weights().layers.len() - 1;
        let rows = |layer| match inputs.batch() {
            batch if batch.is_decode() => self.lengths.len(),
            _ if layer == last => inputs.final_rows(),
            batch => batch.rows(),
        };
        let read = |dispatcher: &routing::Dispatcher| {
            dispatcher.read(&self.stream, self.model.weights(), rows)
        };
        self.decoder.dispatcher.as_ref().map_or(Ok(Vec::new()), read)
    }

    /// Each layer's KV pages, to copy, export or import them. FP8 keys are stored
    /// [spread](mircuda_ops::Attention::with_spread_keys).
    pub fn caches_mut(&mut self) -> &mut [PagedKvCache] {
        &mut self.decoder.caches
    }

    /// The token in each KV slot, `[page_count, page_size]`, which penalties read. To export or
    /// import a page with its history, copy its part of this too.
    pub fn token_ids_mut(&mut self) -> Result<DeviceBuffer<u32>> {
        Ok(self.decoder.token_ids.view(..)?)
    }

    /// The device memory of the KV pool, with its token ids.
    pub fn kv_bytes(&self) -> usize {
        let caches = self.decoder.caches.iter().map(|cache| cache.spec().bytes());
        caches.sum::<usize>() + self.decoder.token_ids.bytes()
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        self.limits.check_step(step)?;
        step.spans().try_for_each(|span| self.decoder.spans.check(&self.stream, span))?;
        self.lanes.run(&self.stream, &mut self.decoder, |inputs, transfers| {
            inputs.upload(transfers, step, &self.rows)
        })?;
        self.remember(step)
    }

    fn remember(&mut self, step: &Step) -> Result<()> {
        self.rows.clear();
        self.lengths.clear();
        self.wanted.clear();
        for (sequence, row) in step.sequences.iter().zip(0..) {
            self.rows.insert(sequence.id.as_u128(), row);
            self.lengths.push(sequence.table.token_count());
            self.wanted.push(Wanted::by(sequence, self.limits.sampled_vocabulary));
        }
        self.logits = self.decoder.logits(self.lengths.len())?;
        self.sampled = self.lanes.last().choices.tokens.view(..self.lengths.len())?;
        Ok(())
    }
}

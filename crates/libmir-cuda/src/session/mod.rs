mod activations;
mod capacity;
mod decoder;
mod executor;
mod inputs;
mod readback;
mod routing;
mod sequence;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, VecDeque};

use decoder::Decoder;
use inputs::Inputs;
use libmir_runtime::backend::{Candidate, Limits, SamplingLogits, Step};
use libmir_runtime::{SessionOptions, Uuid};
use mircuda::{DeviceBuffer, Graph, Stream, bf16};
use mircuda_ops::{SamplerRow, StagedBuffer};
use readback::Mailbox;

use crate::{CudaModel, Error, PagedKvCache, Result, sampling};

/// A model with a KV pool of its own. The caller hands out the page numbers.
///
/// Its own methods run one sequence and leave the results on the device. As an
/// [`Executor`](libmir_runtime::backend::Executor) it runs batches and reads them back. Either way a
/// decode step is one CUDA graph, and nothing waits for the device unless it says so.
#[derive(Debug)]
pub struct CudaModelSession {
    model: CudaModel,
    stream: Stream,
    limits: Limits,
    inputs: Inputs,
    decoder: Decoder,
    /// One for each bucket of batch sizes.
    graphs: HashMap<usize, Graph>,
    /// The last step's sequences: their rows by id, their lengths, and views of their results.
    rows: HashMap<Uuid, u32>,
    lengths: Vec<usize>,
    logits: DeviceBuffer<bf16>,
    sampled: DeviceBuffer<u32>,
    /// The candidates that each of them asked for.
    listed: Vec<usize>,
    resampling: StagedBuffer<SamplerRow>,
    prompt_logits: DeviceBuffer<bf16>,
    unread: VecDeque<Mailbox>,
    spare_mailboxes: Vec<Mailbox>,
}

/// The session of a mixture-of-experts model is the same type.
pub type CudaMoeModelSession = CudaModelSession;

impl CudaModelSession {
    /// Allocates the KV pool and all scratch memory. Steps allocate no device memory.
    pub fn new(model: &CudaModel, options: SessionOptions) -> Result<Self> {
        let backend = model.backend();
        let (pool, stream) = (backend.pool(), backend.stream());
        let limits = model.limits(&options)?;
        model.check_room(&limits)?;
        let prompt_logits = capacity::spare_logit_rows(&limits) * limits.vocabulary;
        let decoder = Decoder::new(model, limits)?;
        Ok(Self {
            model: model.clone(),
            stream: stream.clone(),
            limits,
            inputs: Inputs::new(backend, &limits)?,
            graphs: HashMap::new(),
            rows: HashMap::new(),
            lengths: Vec::new(),
            logits: decoder.logits(0)?,
            sampled: decoder.tokens.view(..0)?,
            listed: Vec::new(),
            decoder,
            resampling: StagedBuffer::new(pool, stream, limits.max_sequences)?,
            prompt_logits: pool.allocate(stream, prompt_logits)?,
            unread: VecDeque::new(),
            spare_mailboxes: Vec::new(),
        })
    }

    /// Captures and runs the graph of every batch size, so that no later step pauses for that.
    /// It touches no KV page, but the last step's logits and tokens are lost.
    pub fn warm_up(&mut self) -> Result<()> {
        self.remember(&Step::new(&[]))?;
        let sizes = 1..=self.limits.max_sequences;
        for bucket in sizes.map(|size| self.inputs.bucket(size)).collect::<BTreeSet<_>>() {
            self.inputs.upload_padding(&self.stream, bucket)?;
            self.launch()?;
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

    /// Samples the last logits anew, and returns [`sampled`](Self::sampled).
    pub fn sample(&mut self, policy: SamplingLogits) -> Result<&DeviceBuffer<u32>> {
        if self.lengths.is_empty() {
            return Err(Error::NoLogits);
        }
        let rows = self.lengths.iter().map(|&length| sampling::sampler_row(policy, length));
        let rows = self.resampling.write(&self.stream, &rows.collect::<Result<Vec<_>>>()?)?;
        self.decoder.sample(&self.stream, &rows)?;
        self.listed.fill(sampling::candidate_count(policy, self.limits.sampled_vocabulary));
        Ok(&self.sampled)
    }

    /// Waits for the candidates that [`SamplingLogits::TopK`] last asked for: a list for each
    /// sequence, best first.
    pub fn read_candidates(&mut self) -> Result<Vec<Vec<Candidate>>> {
        let mut mailbox = self.take_mailbox()?;
        mailbox.post_tokens(&self.stream, &self.decoder, &self.listed)?;
        Ok(self.collect(mailbox)?.candidates)
    }

    /// Waits for the experts that the last step's rows chose: `[rows, selections]` for each routed
    /// layer. It is a diagnostic; running a model never needs it.
    pub fn read_routing(&self) -> Result<Vec<Vec<u32>>> {
        let batch = self.inputs.batch();
        let rows = if batch.is_decode() { self.lengths.len() } else { batch.rows() };
        let read = |dispatcher: &routing::Dispatcher| {
            dispatcher.read(&self.stream, self.model.weights(), rows)
        };
        self.decoder.dispatcher.as_ref().map_or(Ok(Vec::new()), read)
    }

    /// Each layer's KV pages, to copy, export or import them.
    pub fn caches_mut(&mut self) -> &mut [PagedKvCache] {
        &mut self.decoder.caches
    }

    /// The device memory of the KV pool.
    pub fn kv_bytes(&self) -> usize {
        self.decoder.caches.iter().map(|cache| cache.spec().bytes()).sum()
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        self.limits.check_step(step)?;
        self.inputs.upload(&self.stream, step.sequences, &self.rows)?;
        self.launch()?;
        self.remember(step)
    }

    /// A prefill step has too many shapes for graphs, and kernels long enough not to need them.
    fn launch(&mut self) -> Result<()> {
        let Self { stream, inputs, decoder, graphs, .. } = self;
        if !inputs.batch().is_decode() {
            return decoder.forward(stream, inputs);
        }
        let graph = match graphs.entry(inputs.batch().sequences()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                tracing::debug!(sequences = entry.key(), "capturing a decode graph");
                entry.insert(stream.capture(|stream| decoder.forward(stream, inputs))?)
            }
        };
        Ok(graph.launch(stream)?)
    }

    fn remember(&mut self, step: &Step) -> Result<()> {
        let (sequences, vocabulary) = (step.sequences.iter(), self.limits.sampled_vocabulary);
        self.rows = sequences.clone().map(|sequence| sequence.id).zip(0..).collect();
        self.lengths = sequences.clone().map(|sequence| sequence.table.token_count()).collect();
        self.listed = sequences
            .map(|sequence| sampling::candidate_count(sequence.sampling, vocabulary))
            .collect();
        self.logits = self.decoder.logits(self.lengths.len())?;
        self.sampled = self.decoder.tokens.view(..self.lengths.len())?;
        Ok(())
    }
}

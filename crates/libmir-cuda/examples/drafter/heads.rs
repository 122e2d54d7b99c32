//! Heads in the manner of Medusa: each guesses one draft from the model's last hidden state.

use libmir_cuda::kernels::{
    Embedding, Epilogue, Features, Linear, NormWeight, RmsNorm, Sampler, SamplerOperands,
    SamplerRow, Weight, WeightLayout,
};
use libmir_cuda::libmir_models::{Checkpoint, DrafterNeeds};
use libmir_cuda::libmir_runtime::SessionOptions;
use libmir_cuda::mircuda::{DeviceBuffer, Stream, bf16};
use libmir_cuda::{CudaBackend, DeviceDrafter, DraftSlots, Result, StepRows, Tokens};

#[derive(Debug)]
pub struct Heads {
    stream: Stream,
    layers: usize,
    shape: WeightLayout,
    final_norm: NormWeight,
    heads: Vec<Weight>,
    norm: RmsNorm,
    moves: Features,
    rows: Embedding,
    linear: Linear,
    sampler: Sampler,
    greedy: DeviceBuffer<SamplerRow>,
    /// The hidden state of each row of a step, of the rows before its tails, and of each sequence.
    tapped: DeviceBuffer<bf16>,
    shifted: DeviceBuffer<bf16>,
    last: DeviceBuffer<bf16>,
    logits: DeviceBuffer<bf16>,
    guesses: DeviceBuffer<u32>,
}

impl Heads {
    /// Each of the `heads` is `[vocabulary, hidden size]`.
    pub fn new(
        backend: &CudaBackend,
        checkpoint: &Checkpoint,
        options: &SessionOptions,
        heads: &[Vec<bf16>],
    ) -> Result<Self> {
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let (spec, sequences) = (checkpoint.spec(), options.max_sequences);
        let (vocabulary, width) = (spec.vocabulary, spec.hidden_size);
        let (shape, tails) =
            (WeightLayout::new(vocabulary, width)?, sequences + options.max_step_drafts);
        let norm = checkpoint.norm_weights(&spec.final_norm)?.into_iter().map(bf16::from_f32);
        let norm = pool.upload(stream, &Vec::from_iter(norm))?;
        let upload = |head: &Vec<bf16>| {
            Ok(Weight::from_bf16(stream, pool.upload(stream, head)?, vocabulary, width)?)
        };
        Ok(Self {
            stream: stream.clone(),
            layers: spec.layers.len(),
            shape,
            final_norm: NormWeight::new(norm, spec.final_norm.epsilon)?,
            heads: heads.iter().map(upload).collect::<Result<_>>()?,
            norm: RmsNorm::compile(compiler)?,
            moves: Features::compile(compiler)?,
            rows: Embedding::compile(compiler)?,
            linear: Linear::compile(compiler, shape, Epilogue::new())?,
            sampler: Sampler::prepare(compiler, pool, stream)?,
            greedy: pool.upload(stream, &vec![SamplerRow::greedy(); sequences])?,
            tapped: pool.allocate(stream, options.max_rows.max(tails) * width)?,
            shifted: pool.allocate(stream, tails * width)?,
            last: pool.allocate(stream, sequences * width)?,
            logits: pool.allocate(stream, sequences * vocabulary)?,
            guesses: pool.allocate(stream, sequences)?,
        })
    }
}

impl DeviceDrafter for Heads {
    fn needs(&self) -> DrafterNeeds {
        DrafterNeeds::new(self.heads.len())
            .with_last_tap(self.layers)
            .with_carried_width(self.shape.input_features())
    }

    fn guess(&mut self, mut tails: StepRows, _: Tokens, slots: &mut DraftSlots) -> Result<()> {
        let (stream, batch) = (&self.stream, tails.batch());
        let (vocabulary, width) = (self.shape.output_features(), self.shape.input_features());
        // The newest token has not run, so the last state is that of the row before each tail.
        let mut shifted = self.shifted.view(..batch.rows() * width)?;
        self.moves.shift(stream, batch, (None, tails.carried()?), &mut shifted)?;
        let mut last = self.last.view(..batch.sequences() * width)?;
        self.rows.select_rows(stream, &slots.origins(0)?, &shifted, &mut last)?;

        let mut logits = self.logits.view(..batch.sequences() * vocabulary)?;
        for (pass, head) in self.heads.iter().take(slots.passes()).enumerate() {
            self.linear.execute(stream, &last, head, &mut logits)?;
            let mut best = SamplerOperands {
                logits: &logits,
                vocabulary,
                rows: &self.greedy.view(..batch.sequences())?,
                tokens: &mut self.guesses.view(..batch.sequences())?,
                candidates: None,
            };
            self.sampler.execute(stream, &mut best)?;
            slots.fill(pass, best.tokens, None)?;
        }
        Ok(())
    }

    fn tap(&mut self, layers: usize, residual: &DeviceBuffer<bf16>) -> Result<()> {
        if layers == self.layers {
            let mut tapped = self.tapped.view(..residual.len())?;
            self.norm.execute(&self.stream, residual, &self.final_norm, &mut tapped)?;
        }
        Ok(())
    }

    fn settle(&mut self, mut rows: StepRows, accepted: &DeviceBuffer<u32>) -> Result<()> {
        let batch = rows.batch();
        let tapped = self.tapped.view(..batch.rows() * self.shape.input_features())?;
        Ok(self.moves.carry(&self.stream, batch, (&tapped, accepted), rows.carried()?)?)
    }
}

/// The model's own head.
pub fn own_head(checkpoint: &Checkpoint) -> Result<Vec<bf16>> {
    let head = checkpoint.matrix(&checkpoint.spec().head)?;
    let mut values = vec![bf16::ZERO; head.rows() * head.columns()];
    head.read_bf16(0..head.rows(), 0..head.columns(), &mut values)?;
    Ok(values)
}

use std::ptr;

use bytemuck::{Pod, Zeroable};
use mircuda::{
    Compiler, DeviceBuffer, LaunchConfig, MemoryPool, Stream, Turns, TypedKernel, bf16, cuda_export,
};

use super::{Candidate, HISTOGRAM_BYTES, MAX_CANDIDATES, SLICE_TOKENS, THREADS, logit_rows};
use crate::check::Operand;
use crate::{Result, embedded, params};

cuda_export!(SampleKernel = "sample"(params: params::SamplerParams));

/// How one row is sampled. It lives in device memory, so a graph need not change with it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct SamplerRow(params::SamplerRow);

impl SamplerRow {
    /// Takes the best token, and the lowest id among equals.
    pub fn greedy() -> Self {
        Self::zeroed()
    }

    /// Takes the best token, and lists the best `count`, up to [`MAX_CANDIDATES`].
    pub fn candidates(count: usize) -> Self {
        Self(params::SamplerRow {
            candidates: count.min(MAX_CANDIDATES) as u32,
            ..Self::greedy().0
        })
    }

    /// Keeps the best `top_k` tokens (all, if 0), and of those the fewest whose probability reaches
    /// `top_p`. Takes the first whose running share of the kept probability exceeds `draw`, a
    /// random number in `[0, 1)`.
    pub fn draw(temperature: f32, top_k: usize, top_p: f32, draw: f32) -> Self {
        let top_k = u32::try_from(top_k).unwrap_or(0);
        Self(params::SamplerRow { temperature, top_p, draw, top_k, ..Self::greedy().0 })
    }

    /// Before top-p, drops the tokens less than `min_p` times as probable as the best one.
    #[must_use]
    pub fn with_min_p(self, min_p: f32) -> Self {
        Self(params::SamplerRow { min_p: min_p.clamp(0.0, 1.0), ..self.0 })
    }
}

/// The operands of [`Sampler::execute`].
#[derive(Debug)]
pub struct SamplerOperands<'a> {
    /// One row of logits for each of `rows`.
    pub logits: &'a DeviceBuffer<bf16>,
    /// How many logits of a row are tokens. Any after them are padding, and are never read.
    pub vocabulary: usize,
    /// Each row's settings.
    pub rows: &'a DeviceBuffer<SamplerRow>,
    /// Each row's token, or [`NO_TOKEN`](super::NO_TOKEN).
    pub tokens: &'a mut DeviceBuffer<u32>,
    /// `[rows, MAX_CANDIDATES]`, best first. A row writes only those that it asks for.
    pub candidates: Option<&'a mut DeviceBuffer<Candidate>>,
}

/// Picks tokens on the device. The same logits and settings always give the same token, whatever
/// the other rows are.
#[derive(Debug)]
pub struct Sampler {
    kernel: TypedKernel<SampleKernel>,
    multiprocessors: u32,
    best_keys: DeviceBuffer<u64>,
    arrivals: DeviceBuffer<u32>,
    turns: Turns,
}

impl Sampler {
    /// Loads the kernel, which serves every vocabulary and any number of rows.
    pub fn prepare(compiler: &Compiler, pool: &MemoryPool, stream: &Stream) -> Result<Self> {
        let multiprocessors = stream.context().device().multiprocessors;
        Ok(Self {
            kernel: embedded::load_dependent(compiler, &embedded::SAMPLER, "sample")?,
            multiprocessors: multiprocessors as u32,
            best_keys: pool.allocate(stream, multiprocessors)?,
            arrivals: pool.allocate(stream, multiprocessors)?,
            turns: Turns::new(),
        })
    }

    /// Enqueues the sampling of every row.
    pub fn execute(&mut self, stream: &Stream, operands: &mut SamplerOperands) -> Result<()> {
        let rows = Operand("rows", operands.rows).rows(1)?;
        let logits = Operand("logits", operands.logits);
        let logit_rows = logit_rows(stream, &logits, rows, operands.vocabulary)?;
        Operand("tokens", operands.tokens).has_shape(rows, 1)?.is_apart_from(&logits)?;
        let mut candidates = ptr::null_mut();
        if let Some(list) = &mut operands.candidates {
            let width = MAX_CANDIDATES as u32;
            Operand("candidates", list).has_shape(rows, width)?.is_apart_from(&logits)?;
            candidates = stream.pointer_mut(list)?.cast();
        }
        let params = params::SamplerParams {
            logits: logit_rows,
            rows: stream.pointer(operands.rows)?.cast(),
            tokens: stream.pointer_mut(operands.tokens)?,
            candidates,
            best_keys: stream.pointer_mut(&mut self.best_keys)?,
            arrivals: stream.pointer_mut(&mut self.arrivals)?,
        };
        let slices = logit_rows.vocabulary.div_ceil(SLICE_TOKENS);
        let config = LaunchConfig {
            grid: (rows, (self.multiprocessors / rows).clamp(1, slices), 1),
            ..embedded::blocks(rows, THREADS, HISTOGRAM_BYTES)
        };
        // SAFETY: the blocks of row r touch row r of buffers that have `rows` rows. They use the
        // scratch only if a row has several, and then rows are fewer than multiprocessors. The
        // kernel caps the number of candidates, and no other setting enters an address.
        Ok(self.turns.take(stream, || unsafe { self.kernel.launch(stream, config, (params,)) })?)
    }
}

use std::ptr;

use bytemuck::{Pod, Zeroable};
use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{Result, images, params};

cuda_export!(SampleKernel = "sample"(params: params::SamplerParams));

/// The token of a row whose logits hold NaN, or nothing above negative infinity.
pub const NO_TOKEN: u32 = u32::MAX;

/// The most candidates that a row can list.
pub const MAX_CANDIDATES: usize = 256;

const THREADS: u32 = 1024;
const HISTOGRAM_BYTES: u32 = THREADS * 12 * 4;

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
        Self(params::SamplerRow { temperature, top_p, draw, top_k, candidates: 0 })
    }
}

/// One of a row's best tokens.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    /// The token's id.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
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
    /// Each row's token, or [`NO_TOKEN`].
    pub tokens: &'a mut DeviceBuffer<u32>,
    /// `[rows, MAX_CANDIDATES]`, best first. A row writes only those that it asks for.
    pub candidates: Option<&'a mut DeviceBuffer<Candidate>>,
}

/// Picks tokens on the device. The same logits and settings always give the same token.
#[derive(Clone, Debug)]
pub struct Sampler {
    kernel: TypedKernel<SampleKernel>,
}

impl Sampler {
    /// Loads the kernel, which serves every vocabulary.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: images::load_dependent(compiler, &images::SAMPLER, "sample")? })
    }

    /// Enqueues the sampling of every row.
    pub fn execute(&self, stream: &Stream, operands: &mut SamplerOperands) -> Result<()> {
        let rows = Operand("rows", operands.rows).rows(1)?;
        let logits = Operand("logits", operands.logits);
        let stride = logits.rows(rows)?;
        let vocabulary = check::count("the vocabulary", operands.vocabulary)?;
        check::at_most("the vocabulary", operands.vocabulary, stride as usize)?;
        Operand("tokens", operands.tokens).has_shape(rows, 1)?.is_apart_from(&logits)?;
        let mut candidates = ptr::null_mut();
        if let Some(list) = &mut operands.candidates {
            let width = MAX_CANDIDATES as u32;
            Operand("candidates", list).has_shape(rows, width)?.is_apart_from(&logits)?;
            candidates = stream.pointer_mut(list)?.cast();
        }
        let params = params::SamplerParams {
            logits: stream.pointer(operands.logits)?,
            rows: stream.pointer(operands.rows)?.cast(),
            tokens: stream.pointer_mut(operands.tokens)?,
            candidates,
            stride,
            vocabulary,
        };
        let config = images::blocks(rows, THREADS, HISTOGRAM_BYTES);
        // SAFETY: block r touches row r of buffers that have `rows` rows. The kernel caps the
        // number of candidates, and no other setting enters an address.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

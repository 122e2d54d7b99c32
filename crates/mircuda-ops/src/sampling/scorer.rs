use bytemuck::{Pod, Zeroable};
use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use super::{Candidate, HISTOGRAM_BYTES, MAX_CANDIDATES, THREADS, logit_rows};
use crate::check::Operand;
use crate::{Result, embedded, params};

cuda_export!(ScoreKernel = "score"(params: params::ScoreParams));

/// Which log-probabilities one row wants. It lives in device memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct ScoreRow(u32);

impl ScoreRow {
    /// None. The row is neither read nor written.
    pub const SKIP: Self = Self(0);

    /// That of its token, and those of the best `count`, up to [`MAX_CANDIDATES`].
    pub fn best(count: usize) -> Self {
        Self(count.min(MAX_CANDIDATES) as u32 + 1)
    }
}

/// The operands of [`Scorer::execute`].
#[derive(Debug)]
pub struct ScorerOperands<'a> {
    /// One row of logits for each of `rows`.
    pub logits: &'a DeviceBuffer<bf16>,
    /// How many logits of a row are tokens. Any after them are padding, and are never read.
    pub vocabulary: usize,
    /// What each row wants.
    pub rows: &'a DeviceBuffer<ScoreRow>,
    /// Each row's token.
    pub tokens: &'a DeviceBuffer<u32>,
    /// Its log-probability. If the token is not in the vocabulary, or the logits hold NaN or nothing
    /// above negative infinity, this is NaN and the row lists nothing.
    pub chosen: &'a mut DeviceBuffer<f32>,
    /// `[rows, MAX_CANDIDATES]`, best first. A row writes only those that it asks for.
    pub best: &'a mut DeviceBuffer<Candidate>,
}

/// Computes natural log-probabilities on the device. A row's are the same to the bit in any batch.
#[derive(Clone, Debug)]
pub struct Scorer {
    kernel: TypedKernel<ScoreKernel>,
}

impl Scorer {
    /// Loads the kernel, which serves every vocabulary.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: embedded::load_dependent(compiler, &embedded::SCORE, "score")? })
    }

    /// Enqueues the scoring of every row.
    pub fn execute(&self, stream: &Stream, operands: &mut ScorerOperands) -> Result<()> {
        let rows = Operand("rows", operands.rows).rows(1)?;
        let logits = Operand("logits", operands.logits);
        Operand("tokens", operands.tokens).has_shape(rows, 1)?;
        Operand("chosen", operands.chosen).has_shape(rows, 1)?.is_apart_from(&logits)?;
        let width = MAX_CANDIDATES as u32;
        Operand("best", operands.best).has_shape(rows, width)?.is_apart_from(&logits)?;
        let params = params::ScoreParams {
            logits: logit_rows(stream, &logits, rows, operands.vocabulary)?,
            rows: stream.pointer(operands.rows)?.cast(),
            tokens: stream.pointer(operands.tokens)?,
            chosen: stream.pointer_mut(operands.chosen)?,
            best: stream.pointer_mut(operands.best)?.cast(),
        };
        let config = embedded::blocks(rows, THREADS, HISTOGRAM_BYTES);
        // SAFETY: block r touches row r of buffers that have `rows` rows. The kernel bounds the
        // token by the vocabulary, and caps the length of the list.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

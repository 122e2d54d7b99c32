use bytemuck::{Pod, Zeroable};
use mircuda::{Compiler, DeviceBuffer, LaunchConfig, Stream, TypedKernel, bf16, cuda_export};

use super::{SLICE_TOKENS, THREADS, logit_rows};
use crate::check::{self, Operand};
use crate::{Batch, Result, images, params};

cuda_export!(AdjustKernel = "adjust"(params: params::AdjustParams));

/// The penalties and the mask of one row. It lives in device memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct AdjustmentRow(params::AdjustmentRow);

impl AdjustmentRow {
    /// Changes nothing.
    pub const NEUTRAL: Self = Self(params::AdjustmentRow {
        repetition: 1.0,
        presence: 0.0,
        frequency: 0.0,
        prompt_length: 0,
        mask: 0,
    });

    /// Divides the logit of each token of the sequence by `penalty` if it is positive, and
    /// multiplies it otherwise.
    #[must_use]
    pub fn with_repetition(self, penalty: f32) -> Self {
        Self(params::AdjustmentRow { repetition: penalty, ..self.0 })
    }

    /// After that, takes `presence + frequency * count` from each token that occurs `count` times
    /// from position `prompt_length` on.
    #[must_use]
    pub fn with_occurrences(self, presence: f32, frequency: f32, prompt_length: usize) -> Self {
        let prompt_length = u32::try_from(prompt_length).unwrap_or(u32::MAX);
        Self(params::AdjustmentRow { presence, frequency, prompt_length, ..self.0 })
    }

    /// Gives negative infinity to the tokens that mask number `index` forbids. A mask that does not
    /// exist forbids all.
    #[must_use]
    pub fn with_mask(self, index: u32) -> Self {
        Self(params::AdjustmentRow { mask: index.saturating_add(1), ..self.0 })
    }
}

/// The operands of [`Adjuster::execute`].
#[derive(Debug)]
pub struct AdjusterOperands<'a> {
    /// One row of logits for each sequence of `batch`.
    pub logits: &'a DeviceBuffer<bf16>,
    /// How many logits of a row are tokens. Any after them are neither read nor written.
    pub vocabulary: usize,
    /// Each row's settings.
    pub rows: &'a DeviceBuffer<AdjustmentRow>,
    /// Each row's length and pages.
    pub batch: &'a Batch,
    /// `[pages, page_size]`: the token in each KV slot, as a [`TokenRecord`](crate::TokenRecord)
    /// leaves them.
    pub token_ids: &'a DeviceBuffer<u32>,
    /// `[masks, vocabulary / 32]`, rounded up. Bit `t % 32` of word `t / 32` allows token `t`.
    pub masks: Option<&'a DeviceBuffer<u32>>,
    /// Shaped like `logits`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Applies penalties and masks to a copy of the logits, for a [`Sampler`](super::Sampler).
///
/// It computes in f32 and rounds once to BF16. NaN stays NaN, even where it is masked.
#[derive(Clone, Debug)]
pub struct Adjuster {
    kernel: TypedKernel<AdjustKernel>,
}

impl Adjuster {
    /// Loads the kernel, which serves every vocabulary.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: images::load_dependent(compiler, &images::ADJUST, "adjust")? })
    }

    /// Enqueues the adjustment of every row.
    pub fn execute(&self, stream: &Stream, operands: &mut AdjusterOperands) -> Result<()> {
        let (batch, page_size) = (operands.batch.lists(stream)?, operands.batch.page_size());
        check::require(page_size.is_power_of_two(), "the page size", page_size, "a power of two")?;
        check::count("the number of token ids", operands.token_ids.len())?;
        let logits = Operand("logits", operands.logits);
        let logit_rows = logit_rows(stream, &logits, batch.count, operands.vocabulary)?;
        Operand("rows", operands.rows).has_shape(batch.count, 1)?;
        Operand("output", operands.output)
            .has_shape(batch.count, logit_rows.stride)?
            .is_apart_from(&logits)?;
        let count_masks = |masks| Operand("masks", masks).rows(logit_rows.vocabulary.div_ceil(32));
        let params = params::AdjustParams {
            logits: logit_rows,
            rows: stream.pointer(operands.rows)?.cast(),
            batch,
            token_ids: stream.pointer(operands.token_ids)?,
            masks: params::optional(stream, operands.masks)?,
            output: stream.pointer_mut(operands.output)?,
            page_count: Operand("token_ids", operands.token_ids).rows(page_size as u32)?,
            page_shift: page_size.ilog2(),
            mask_count: operands.masks.map_or(Ok(0), count_masks)?,
        };
        let config = LaunchConfig {
            grid: (batch.count, logit_rows.vocabulary.div_ceil(SLICE_TOKENS), 1),
            ..images::blocks(batch.count, THREADS, 0)
        };
        // SAFETY: the blocks of row r touch row r of buffers that have a row for each sequence, and
        // the batch lists the pages of a sequence's whole length. The kernel bounds each page, mask
        // and token.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

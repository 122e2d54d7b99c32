use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use mircuda::{Compiler, DeviceBuffer, LaunchConfig, Stream, TypedKernel, bf16, cuda_export};
pub use mircuda_types::MAX_BIASES;

use super::{SLICE_TOKENS, THREADS, logit_rows};
use crate::check::{self, Operand};
use crate::{Batch, Result, embedded, params};

cuda_export!(AdjustKernel = "adjust"(params: params::AdjustParams));

// The kernel has a thread for each bias.
const _: () = assert!(MAX_BIASES == THREADS as usize);

/// A change to one token's logit. It lives in device memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct TokenBias(params::TokenBias);

impl TokenBias {
    /// Adds `value` before the penalties. Negative infinity bans the token instead, and infinity gives
    /// it the largest logit, even if it is banned.
    pub fn new(token: u32, value: f32) -> Self {
        Self(params::TokenBias { token, value, ..Zeroable::zeroed() })
    }

    /// Also adds `growth` times the logit's magnitude, after the penalties.
    #[must_use]
    pub fn with_growth(self, growth: f32) -> Self {
        Self(params::TokenBias { growth, ..self.0 })
    }

    /// Applies it only where the sequence ends in this run of [`AdjusterOperands::prefixes`].
    #[must_use]
    pub fn with_prefix(self, run: Range<usize>) -> Self {
        let [prefix_start, prefix_length] = [run.start, run.len()].map(narrow);
        Self(params::TokenBias { prefix_start, prefix_length, ..self.0 })
    }
}

/// The biases, the penalties and the mask of one row. It lives in device memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct AdjustmentRow(params::AdjustmentRow);

impl AdjustmentRow {
    /// Changes nothing.
    pub const NEUTRAL: Self = Self(params::AdjustmentRow {
        repetition: 1.0,
        presence: 0.0,
        frequency: 0.0,
        prompt_boost: 1.0,
        prompt_length: 0,
        no_repeat_ngram: 0,
        no_prompt_ngram: 0,
        first_bias: 0,
        bias_count: 0,
        mask: 0,
    });

    /// Takes this run of [`AdjusterOperands::biases`], of up to [`MAX_BIASES`].
    pub fn with_biases(self, run: Range<usize>) -> Result<Self> {
        check::at_most("the number of a row's biases", run.len(), MAX_BIASES)?;
        let [first_bias, bias_count] = [run.start, run.len()].map(narrow);
        Ok(Self(params::AdjustmentRow { first_bias, bias_count, ..self.0 }))
    }

    /// Multiplies the logit of each token of the prompt by `boost` if it is positive, and divides it
    /// otherwise. [`with_occurrences`](Self::with_occurrences) says where the prompt ends.
    #[must_use]
    pub fn with_prompt_boost(self, boost: f32) -> Self {
        Self(params::AdjustmentRow { prompt_boost: boost, ..self.0 })
    }

    /// Bans a token that would repeat a run of `anywhere` tokens of the sequence, or one of
    /// `in_prompt` tokens of its prompt. A size of 0 bans none.
    #[must_use]
    pub fn with_unique_ngrams(self, anywhere: usize, in_prompt: usize) -> Self {
        let [no_repeat_ngram, no_prompt_ngram] = [anywhere, in_prompt].map(narrow);
        Self(params::AdjustmentRow { no_repeat_ngram, no_prompt_ngram, ..self.0 })
    }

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
        let prompt_length = narrow(prompt_length);
        Self(params::AdjustmentRow { presence, frequency, prompt_length, ..self.0 })
    }

    /// Gives negative infinity to the tokens that mask number `index` forbids. A mask that does not
    /// exist forbids all.
    #[must_use]
    pub fn with_mask(self, index: u32) -> Self {
        Self(params::AdjustmentRow { mask: index.saturating_add(1), ..self.0 })
    }
}

fn narrow(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}

/// The operands of [`Adjuster::execute`].
#[derive(Debug)]
pub struct AdjusterOperands<'a> {
    /// One row of logits for each sequence of `batch`, and one more for each of its drafts. A padded batch has
    /// one for each of its rows.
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
    /// Those of all rows.
    pub biases: Option<&'a DeviceBuffer<TokenBias>>,
    /// The tokens of their prefixes.
    pub prefixes: Option<&'a DeviceBuffer<u32>>,
    /// Shaped like `logits`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Applies biases, penalties and masks to a copy of the logits, for a [`Sampler`](super::Sampler).
///
/// It computes in f32 and rounds once to BF16, and a finite logit stays finite unless it is banned.
/// NaN stays NaN, even where it is masked.
#[derive(Clone, Debug)]
pub struct Adjuster {
    kernel: TypedKernel<AdjustKernel>,
}

impl Adjuster {
    /// Loads the kernel, which serves every vocabulary.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: embedded::load_dependent(compiler, &embedded::ADJUST, "adjust")? })
    }

    /// Enqueues the adjustment of every row.
    pub fn execute(&self, stream: &Stream, operands: &mut AdjusterOperands) -> Result<()> {
        let batch = operands.batch.lists(stream, None, 0)?;
        let token_ids = operands.batch.token_ids(stream, operands.token_ids)?;
        let choices = operands.batch.choices();
        let logits = Operand("logits", operands.logits);
        let logit_rows = logit_rows(stream, &logits, choices, operands.vocabulary)?;
        Operand("rows", operands.rows).has_shape(choices, 1)?;
        Operand("output", operands.output)
            .has_shape(choices, logit_rows.stride)?
            .is_apart_from(&logits)?;
        let count_masks = |masks| Operand("masks", masks).rows(logit_rows.vocabulary.div_ceil(32));
        let params = params::AdjustParams {
            logits: logit_rows,
            rows: stream.pointer(operands.rows)?.cast(),
            batch,
            token_ids,
            masks: params::optional(stream, operands.masks)?,
            biases: params::optional(stream, operands.biases)?.cast(),
            prefixes: params::optional(stream, operands.prefixes)?,
            output: stream.pointer_mut(operands.output)?,
            mask_count: operands.masks.map_or(Ok(0), count_masks)?,
            bias_count: narrow(operands.biases.map_or(0, DeviceBuffer::len)),
            prefix_count: narrow(operands.prefixes.map_or(0, DeviceBuffer::len)),
        };
        let config = LaunchConfig {
            grid: (choices, logit_rows.vocabulary.div_ceil(SLICE_TOKENS), 1),
            ..embedded::blocks(choices, THREADS, 0)
        };
        // SAFETY: the blocks of row r touch row r of buffers that have a row for each choice, and
        // the batch lists the pages of a sequence's whole length. The kernel bounds each page, mask,
        // bias, prefix and token.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

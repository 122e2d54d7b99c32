use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, cuda_export};

use crate::check::Operand;
use crate::{Batch, Result, embedded, params};

cuda_export!(LookupKernel = "look_up_drafts"(params: params::LookupParams));

const THREADS: u32 = 1024;

/// The operands of [`DraftLookup::execute`].
#[derive(Debug)]
pub struct DraftLookupOperands<'a> {
    /// Each sequence's length, pages and tail.
    pub batch: &'a Batch,
    /// `[pages, page_size]`: the token in each KV slot before the tails.
    pub token_ids: &'a DeviceBuffer<u32>,
    /// One for each row of the tails. Only a tail's first is read.
    pub tokens: &'a DeviceBuffer<u32>,
    /// What those may [refer](crate::Embedding::sampled) to.
    pub sampled: &'a DeviceBuffer<u32>,
    /// Shaped like `tokens`. Only those of drafts are written.
    pub guesses: &'a mut DeviceBuffer<u32>,
}

/// Finds the longest earlier occurrence of up to 16 last tokens, the latest among equals, and guesses what
/// followed it.
#[derive(Clone, Debug)]
pub struct DraftLookup {
    kernel: TypedKernel<LookupKernel>,
}

impl DraftLookup {
    /// Loads the kernel, which serves every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self {
            kernel: embedded::load_dependent(compiler, &embedded::LOOKUP, "look_up_drafts")?,
        })
    }

    /// Enqueues the guesses of every sequence that has drafts.
    pub fn execute(&self, stream: &Stream, operands: &mut DraftLookupOperands) -> Result<()> {
        let DraftLookupOperands { batch, token_ids, tokens, sampled, guesses } = operands;
        let choices = batch.choices();
        Operand("tokens", tokens).has_shape(choices, 1)?;
        Operand("guesses", guesses).has_shape(choices, 1)?;
        let params = params::LookupParams {
            batch: batch.lists(stream, None, 0)?,
            token_ids: batch.token_ids(stream, token_ids)?,
            tokens: stream.pointer(tokens)?,
            sampled: stream.pointer(sampled)?,
            guesses: stream.pointer_mut(guesses)?,
            sampled_count: Operand("sampled", sampled).rows(1)?,
            choices,
        };
        let config = embedded::blocks(params.batch.count, THREADS, 0);
        // SAFETY: a block touches one sequence's tail, if the buffers have it. The batch lists the pages of a
        // sequence's whole length, and the kernel bounds their numbers.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

use bytemuck::{Pod, Zeroable};
use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, cuda_export};

use super::threads;
use crate::check::{self, Operand};
use crate::{Batch, Result, embedded, params};

cuda_export!(AcceptKernel = "accept_drafts"(params: params::AcceptParams));
cuda_export!(RewindKernel = "rewind_batch"(params: params::RewindBatchParams));
cuda_export!(CorrectKernel = "correct_words"(params: params::CorrectParams));

/// The operands of [`Verdict::accept`].
#[derive(Debug)]
pub struct AcceptOperands<'a> {
    /// The sequences, with their [tails](crate::Tail).
    pub batch: &'a Batch,
    /// The token in each row of the tails.
    pub tokens: &'a DeviceBuffer<u32>,
    /// The token that each of those rows chose.
    pub chosen: &'a DeviceBuffer<u32>,
    /// For each sequence, `u32::MAX`, or how many drafts count as right whatever they are.
    pub assumed: Option<&'a DeviceBuffer<u32>>,
    /// Each sequence's first drafts that equal what was chosen before them.
    pub accepted: &'a mut DeviceBuffer<u32>,
    /// Its other drafts.
    pub rejected: &'a mut DeviceBuffer<u32>,
    /// What it chose after the accepted ones.
    pub next_tokens: &'a mut DeviceBuffer<u32>,
}

/// Some words of a step's inputs that depend on how many drafts the step before rejects. It lives in device
/// memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct Correction(params::Correction);

impl Correction {
    /// If sequence number `source` rejects `r` drafts, run `r - 1` of the alternatives from `first` on
    /// replaces the `len` words at `target`.
    pub fn new(source: u32, target: u32, first: u32, len: u32) -> Self {
        Self(params::Correction { source, target, first, len })
    }
}

/// Accepts drafts on the device, and corrects a next step that was described as though all were right.
#[derive(Clone, Debug)]
pub struct Verdict {
    accept: TypedKernel<AcceptKernel>,
    rewind: TypedKernel<RewindKernel>,
    correct: TypedKernel<CorrectKernel>,
}

impl Verdict {
    /// Loads the kernels, which serve every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        let module = compiler.load(&embedded::VERDICT)?;
        Ok(Self {
            accept: embedded::load_dependent(compiler, &embedded::VERDICT, "accept_drafts")?,
            rewind: module.kernel()?,
            correct: module.kernel()?,
        })
    }

    /// Enqueues the verdict on each sequence's drafts.
    pub fn accept(&self, stream: &Stream, operands: &mut AcceptOperands) -> Result<()> {
        let AcceptOperands { batch, tokens, chosen, assumed, accepted, rejected, next_tokens } =
            operands;
        let (choices, batch) = (batch.choices(), batch.params(stream, 0)?);
        Operand("tokens", tokens).has_shape(choices, 1)?;
        Operand("chosen", chosen).has_shape(choices, 1)?;
        assumed
            .iter()
            .try_for_each(|it| Operand("assumed", it).has_shape(batch.count, 1).map(drop))?;
        let output = |name, buffer: &mut DeviceBuffer<u32>| {
            Operand(name, buffer)
                .has_shape(batch.count, 1)?
                .is_apart_from(&Operand("chosen", chosen))?;
            Result::<_>::Ok(stream.pointer_mut(buffer)?)
        };
        let params = params::AcceptParams {
            batch,
            tokens: stream.pointer(tokens)?,
            chosen: stream.pointer(chosen)?,
            assumed: params::optional(stream, *assumed)?,
            accepted: output("accepted", accepted)?,
            rejected: output("rejected", rejected)?,
            next_tokens: output("next_tokens", next_tokens)?,
            choices,
        };
        // SAFETY: thread s touches entry s of lists that have one for each sequence, and bounds its tail.
        Ok(unsafe { self.accept.launch(stream, threads(batch.count), (params,)) }?)
    }

    /// Enqueues the move of each sequence's rows back by `rejected[sources[sequence]]`, if that exists, as far
    /// as its [slack](crate::Tail::slack) allows.
    pub fn rewind(
        &self,
        stream: &Stream,
        sources: &DeviceBuffer<u32>,
        rejected: &DeviceBuffer<u32>,
        batch: &mut Batch,
    ) -> Result<()> {
        let count = check::count("the number of sequences in the batch", batch.sequences())?;
        Operand("sources", sources).has_shape(count, 1)?;
        let (sequences, tails) = batch.entries_mut(stream)?;
        let params = params::RewindBatchParams {
            sequences,
            tails,
            sources: stream.pointer(sources)?,
            rejected: stream.pointer(rejected)?,
            count,
            rejected_count: Operand("rejected", rejected).rows(1)?,
        };
        // SAFETY: thread s touches sequence s and bounds its source. The batch lists the pages of each slack.
        Ok(unsafe { self.rewind.launch(stream, threads(count), (params,)) }?)
    }

    /// Enqueues the corrections of `words`. One that reaches past a buffer is left out.
    pub fn correct(
        &self,
        stream: &Stream,
        (corrections, alternatives): (&DeviceBuffer<Correction>, &DeviceBuffer<u32>),
        rejected: &DeviceBuffer<u32>,
        words: &mut DeviceBuffer<u32>,
    ) -> Result<()> {
        let list = Operand("corrections", corrections);
        let params = params::CorrectParams {
            corrections: stream.pointer(corrections)?.cast(),
            alternatives: stream.pointer(alternatives)?,
            rejected: stream.pointer(rejected)?,
            rejected_count: Operand("rejected", rejected).rows(1)?,
            alternative_count: Operand("alternatives", alternatives).rows(1)?,
            word_count: Operand("words", words).rows(1)?,
            words: stream.pointer_mut(words)?,
        };
        // SAFETY: block c reads correction c once, and bounds all that it names.
        Ok(unsafe {
            self.correct.launch(stream, embedded::blocks(list.rows(1)?, 32, 0), (params,))
        }?)
    }
}

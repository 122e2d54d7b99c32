mod operands;
mod pages;
mod relay;

use std::ptr;

use mircuda::{Compiler, MemoryPool, Stream, Turns, TypedKernel, cuda_export};
use mircuda_types::DeltaShape;
pub use operands::{DeltaAcceptOperands, DeltaOperands, DeltaWeights};
pub use pages::StatePages;
use relay::Relay;

use crate::check::{self, Operand};
use crate::{Batch, NormWeight, Result, embedded, params};

cuda_export!(DeltaKernel = "delta_recurrent"(params: params::DeltaParams));

const THREADS: u32 = 256;
/// A block keeps a whole head's state in its registers, or in shared memory.
const MAX_HEAD_SIZE: usize = 128;
const MAX_HEADS: usize = 1 << 10;
const _: () = assert!(DeltaShape::JOURNAL_TOKENS == params::DELTA_JOURNAL as usize);

/// All of a Gated DeltaNet layer between its projections, for decode and for ragged prefill.
///
/// Queries `q`, keys `k` and values `v` are convolved over time and pass through SiLU. Then `k` is scaled
/// to length 1, and `q` to `1 / sqrt(key_size)`. For each token, a value head's state `S` and its output are
///
/// ```text
/// S *= exp(-exp(log_rate) * softplus(step + step_bias))
/// S += k * transpose(sigmoid(strength) * (v - transpose(S) * k))
/// output = norm(transpose(S) * q) * silu(gate)
/// ```
///
/// A page outside the pool is never touched, and makes the next synchronization fail.
#[derive(Debug)]
pub struct DeltaRule {
    shape: DeltaShape,
    recurrent: TypedKernel<DeltaKernel>,
    /// The same for drafts, or any other rows after the first.
    rounds: TypedKernel<DeltaKernel>,
    chunked: TypedKernel<DeltaKernel>,
    relay: Option<Relay>,
    turns: Turns,
    is_deterministic: bool,
}

impl DeltaRule {
    /// Refuses heads that the kernels cannot take: their sizes are multiples of 8, up to 128.
    pub fn check(shape: DeltaShape) -> Result<()> {
        let DeltaShape { key_heads, value_heads, key_size, value_size } = shape;
        for size in [key_size, value_size] {
            let is_valid = (8..=MAX_HEAD_SIZE).contains(&size) && size.is_multiple_of(8);
            check::require(is_valid, "the head size", size, "a multiple of 8, up to 128")?;
        }
        let is_valid =
            (1..=MAX_HEADS).contains(&value_heads) && value_heads.is_multiple_of(key_heads);
        let expected = format_args!("a multiple of the {key_heads} key heads, up to {MAX_HEADS}");
        check::require(is_valid, "the number of value heads", value_heads, expected)
    }

    /// Loads the kernels, and allocates up to 256 KiB a value head. Layers of one shape can share the result.
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        shape: DeltaShape,
    ) -> Result<Self> {
        Self::check(shape)?;
        let load = |image, symbol| embedded::load_dependent(compiler, image, symbol);
        Ok(Self {
            shape,
            recurrent: load(&embedded::DELTA_RECURRENT, "delta_recurrent")?,
            rounds: load(&embedded::DELTA_RECURRENT, "delta_rounds")?,
            chunked: load(&embedded::DELTA_CHUNKED, "delta_chunked")?,
            relay: Relay::prepare(pool, stream, shape.value_heads)?,
            turns: Turns::new(),
            is_deterministic: false,
        })
    }

    /// Sets whether a row's output is the same bit for bit however a sequence is cut into steps. A
    /// prompt then goes a token at a time, without tensor cores.
    #[must_use]
    pub fn with_deterministic(self, is_deterministic: bool) -> Self {
        Self { is_deterministic, ..self }
    }

    /// The elements that it keeps of a row with drafts.
    pub fn kept_width(shape: DeltaShape) -> usize {
        shape.channels() + 2 * shape.value_heads
    }

    /// Enqueues one launch for the sequences of one row and for tails with drafts, and one for all other rows.
    pub fn execute(&mut self, stream: &Stream, operands: &mut DeltaOperands) -> Result<()> {
        let (params, batch) = (self.step_params(stream, operands)?, operands.batch);
        let params::Batch { rows, decoding, .. } = params.batch;
        check::at_most(
            "the rows of tails with drafts",
            batch.kept_rows() as usize,
            params.kept_rows as usize,
        )?;
        let has_bodies =
            batch.entries().iter().map(|it| it.rows).filter(|&rows| rows > 1).sum::<u32>()
                > batch.kept_rows();
        let mut bodies = params::DeltaParams { stage: params::DELTA_BODIES, ..params };
        if has_bodies && self.is_deterministic {
            self.recur(stream, bodies)?;
        } else if has_bodies {
            let mut legs = batch.entries().iter().filter(|it| it.rows > 1).count() as u32;
            if let Some(relay) = self.relay.as_mut().filter(|it| it.suits(batch.entries())) {
                (bodies, legs) = (relay.lend(stream, bodies)?, legs + rows / params::DELTA_CHUNK);
            }
            self.turns.take(stream, || {
                self.launch(stream, &self.chunked, bodies, legs, params::DELTA_CHUNKED_SHARED_BYTES)
            })?;
        }
        if decoding > 0 || batch.kept_rows() > 0 {
            let are_states_settled = params.are_states_settled * u32::from(!has_bodies);
            let stage = params::DELTA_ENDS;
            self.recur(stream, params::DeltaParams { stage, are_states_settled, ..params })?;
        }
        Ok(())
    }

    /// Enqueues the same output a token at a time, and changes no state.
    pub fn try_out(&self, stream: &Stream, operands: &mut DeltaOperands) -> Result<()> {
        let params = self.step_params(stream, operands)?;
        self.recur(stream, params::DeltaParams { stage: params::DELTA_TRIAL, ..params })
    }

    /// Enqueues the entry into the states of each kept tail's first row and accepted drafts.
    pub fn accept(&self, stream: &Stream, operands: &mut DeltaAcceptOperands) -> Result<()> {
        let DeltaAcceptOperands { kept, accepted, weights, states, batch } = operands;
        let (params, stride) =
            (self.params(stream, weights, states, batch)?, Self::kept_width(self.shape) as u32);
        Operand("accepted", accepted).has_shape(params.batch.count, 1)?;
        let params = params::DeltaParams {
            projections: stream.pointer(kept)?,
            accepted: stream.early_pointer(accepted)?,
            kept_rows: Operand("kept", kept).is_aligned()?.rows(stride)?,
            stride,
            stage: params::DELTA_ACCEPTED,
            ..params
        };
        self.recur(stream, params)
    }

    fn recur(&self, stream: &Stream, params: params::DeltaParams) -> Result<()> {
        let is_plain = params.stage == params::DELTA_ENDS && params.kept_rows == 0;
        let kernel = if is_plain { &self.recurrent } else { &self.rounds };
        self.launch(stream, kernel, params, params.batch.count, params.head_bytes)
    }

    fn launch(
        &self,
        stream: &Stream,
        kernel: &TypedKernel<DeltaKernel>,
        params: params::DeltaParams,
        legs: u32,
        shared_bytes: u32,
    ) -> Result<()> {
        let blocks = check::count("sequences times heads", legs as usize * self.shape.value_heads)?;
        // SAFETY: a block touches the rows of one sequence, in buffers that have the batch's rows,
        // and one head's part of a state, whose pages the batch lists and the block bounds. It also
        // bounds its place in any relay, and among the kept rows.
        Ok(unsafe {
            kernel.launch(stream, embedded::blocks(blocks, THREADS, shared_bytes), (params,))
        }?)
    }

    fn step_params(
        &self,
        stream: &Stream,
        operands: &mut DeltaOperands,
    ) -> Result<params::DeltaParams> {
        let DeltaOperands { projections, weights, states, batch, output, kept } = operands;
        let (mut params, source) =
            (self.params(stream, weights, states, batch)?, Operand("projections", projections));
        let (rows, width, kept_width) = (
            params.batch.rows,
            params.value_heads * params.value_size,
            Self::kept_width(self.shape) as u32,
        );
        params.stride = kept_width + width;
        source.has_shape(rows, params.stride)?.is_aligned()?;
        Operand("output", output).has_shape(rows, width)?.is_aligned()?.is_apart_from(&source)?;
        if let Some(kept) =
            kept.as_mut().filter(|_| batch.kept_rows() > 0 || params.batch.width > 1)
        {
            params.kept_rows =
                Operand("kept", kept).is_aligned()?.is_apart_from(&source)?.rows(kept_width)?;
            params.kept = stream.pointer_mut(kept)?;
        }
        Ok(params::DeltaParams {
            projections: stream.pointer(projections)?,
            output: stream.pointer_mut(output)?,
            ..params
        })
    }

    /// All but the rows and the stage.
    fn params(
        &self,
        stream: &Stream,
        weights: &DeltaWeights,
        states: &mut StatePages,
        batch: &Batch,
    ) -> Result<params::DeltaParams> {
        let are_states_settled = states.note_write(batch).into();
        let (shape, (states, batch)) = (self.shape, states.params(stream, self.shape, batch)?);
        let [key_heads, value_heads, key_size, value_size, channels] = [
            shape.key_heads,
            shape.value_heads,
            shape.key_size,
            shape.value_size,
            shape.channels(),
        ]
        .map(|size| size as u32);
        Operand("taps", &weights.taps)
            .has_shape(channels, DeltaShape::MAX_TAPS as u32)?
            .is_aligned()?;
        Operand("log_rates", &weights.log_rates).has_shape(1, value_heads)?;
        Operand("step_biases", &weights.step_biases).has_shape(1, value_heads)?;
        Ok(params::DeltaParams {
            projections: ptr::null(),
            output: ptr::null_mut(),
            taps: stream.pointer(&weights.taps)?,
            log_rates: stream.pointer(&weights.log_rates)?,
            step_biases: stream.pointer(&weights.step_biases)?,
            norm: NormWeight::params(Some(&weights.norm), stream, value_size)?,
            states,
            batch,
            relayed: ptr::null_mut(),
            relay_counters: ptr::null_mut(),
            kept: ptr::null_mut(),
            accepted: ptr::null(),
            kept_rows: 0,
            key_heads,
            value_heads,
            key_size,
            value_size,
            stride: 0,
            query_scale: (key_size as f32).sqrt().recip(),
            stage: 0,
            head_bytes: shape.state_bytes() as u32 / value_heads,
            are_states_settled,
        })
    }
}

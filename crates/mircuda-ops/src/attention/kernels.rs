//! Launches the attention kernels.

use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, Turns, TypedKernel, cuda_export};

use super::plan::{Decode, Plan, Rows};
use crate::{Result, embedded, params};

cuda_export!(DecodeSignature = "decode_bf16_64"(params: params::DecodeParams));
cuda_export!(PrefillSignature = "prefill_bf16_64"(params: params::PrefillParams));

/// One block merges the splits of a context, so more of them would cost more than they save.
const MAX_SPLITS: u32 = 32;

/// Attention for the sequences that have one row, or a few. Its scratch depends on no batch or context.
#[derive(Debug)]
pub(super) struct DecodeKernel {
    kernel: TypedKernel<DecodeSignature>,
    plan: Plan,
    rows: Rows,
    partials: DeviceBuffer<f32>,
    arrivals: DeviceBuffer<u32>,
    turns: Turns,
}

impl DecodeKernel {
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        plan: Plan,
        rows: Rows,
    ) -> Result<Self> {
        let (image, name) = match rows {
            Rows::One => (&embedded::DECODE, "decode"),
            Rows::Few => (&embedded::DECODE_ROWS, "decode_rows"),
            Rows::Paired => (&embedded::DECODE_ROWS, "decode_paired"),
        };
        Ok(Self {
            kernel: embedded::load_dependent(compiler, image, &plan.layout.kernel_symbol(name))?,
            plan,
            rows,
            partials: pool.allocate(stream, plan.partials_len(rows))?,
            arrivals: pool.allocate(stream, plan.max_shares(rows))?,
            turns: Turns::new(),
        })
    }

    /// `sequences` of the batch have up to its width of rows, which is 1 for [`Rows::One`]. The kernel reads a
    /// settled cache while earlier kernels still run.
    ///
    /// # Safety
    ///
    /// `attention` must describe live operands of the plan's shape, with the batch's rows. If its
    /// heads have keys, the cache must be borrowed mutably.
    pub unsafe fn launch(
        &mut self,
        stream: &Stream,
        attention: params::AttentionParams,
        sequences: u32,
        is_cache_settled: bool,
    ) -> Result<()> {
        let Decode { config, budget, min_share, max_whole } =
            self.plan.decode(self.rows, attention.batch.count, sequences, attention.batch.width);
        let splitting = params::Splitting {
            partials: stream.pointer_mut(&mut self.partials)?,
            arrivals: stream.pointer_mut(&mut self.arrivals)?,
            budget,
            min_share,
            max_whole,
            max_count: MAX_SPLITS,
        };
        let params = params::DecodeParams {
            attention,
            splitting,
            is_cache_settled: is_cache_settled.into(),
        };
        // SAFETY: the plan sized the scratch for any budget. A batch lists a page for each of its
        // positions, and the kernel bounds the page numbers.
        Ok(self.turns.take(stream, || unsafe { self.kernel.launch(stream, config, (params,)) })?)
    }
}

/// Attention for any sequences whose keys and values are in the cache.
#[derive(Debug)]
pub(super) struct PrefillKernel {
    kernel: TypedKernel<PrefillSignature>,
    plan: Plan,
}

impl PrefillKernel {
    pub fn load(compiler: &Compiler, plan: Plan) -> Result<Self> {
        let (image, name) = if plan.has_warpgroups() {
            (&embedded::WARPGROUP_PREFILL, "warpgroup_prefill")
        } else {
            (&embedded::PREFILL, "prefill")
        };
        let kernel = embedded::load_dependent(compiler, image, &plan.layout.kernel_symbol(name))?;
        Ok(Self { kernel, plan })
    }

    /// Serves the sequences that have at least `min_rows`, of which there are at most `sequences`.
    ///
    /// # Safety
    ///
    /// `params` must describe live operands of the plan's shape, with the batch's rows.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        params: params::PrefillParams,
        sequences: u32,
    ) -> Result<()> {
        let config = self.plan.prefill(sequences, params.attention.batch.rows);
        // SAFETY: only the output is written. A batch lists a page for each of its positions, and
        // the kernels bound the page numbers.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

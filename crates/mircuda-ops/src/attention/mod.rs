mod batch;
mod heads;
mod pages;
mod plan;
mod write;

pub use batch::{Batch, BatchSequence};
pub use heads::HeadTransform;
use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, TypedKernel, bf16, cuda_export};
pub(crate) use pages::MAX_HEAD_SIZE;
pub use pages::{KvLayout, KvPages};
use plan::Plan;
pub use write::KvWrite;

use crate::check::{self, Operand};
use crate::{Result, images, params};

cuda_export!(AttentionKernel = "decode_64"(params: params::AttentionParams));

/// How queries weigh the keys up to their own position.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionSettings {
    /// Multiplies the scores. It must be positive.
    pub scale: f32,
    /// How many positions a query sees, its own included. `None` is all of them.
    pub window: Option<usize>,
    /// For each query head, an unscaled score that joins the softmax without a value.
    pub sinks: Option<DeviceBuffer<f32>>,
}

impl AttentionSettings {
    /// No window and no sinks.
    pub fn new(scale: f32) -> Self {
        Self { scale, window: None, sinks: None }
    }
}

/// The operands of [`Attention::execute`].
#[derive(Debug)]
pub struct AttentionOperands<'a> {
    /// `[rows, query_heads, key_size]`.
    pub queries: &'a DeviceBuffer<bf16>,
    /// Holds every key and value of the batch, this step's included.
    pub cache: &'a KvPages,
    /// The sequences.
    pub batch: &'a Batch,
    /// The scale, window and sinks.
    pub settings: &'a AttentionSettings,
    /// `[rows, query_heads, value_size]`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// The operands of [`Attention::execute_fused`].
#[derive(Debug)]
pub struct FusedAttentionOperands<'a> {
    /// Each row's queries, then its keys, then its values. The queries may be overwritten.
    pub projections: &'a mut DeviceBuffer<bf16>,
    /// The norms and rotation of queries and keys.
    pub transform: &'a HeadTransform,
    /// Holds the earlier keys and values, and receives this step's.
    pub cache: &'a mut KvPages,
    /// The sequences.
    pub batch: &'a Batch,
    /// The scale, window and sinks.
    pub settings: &'a AttentionSettings,
    /// `[rows, query_heads, value_size]`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Causal grouped-query attention over paged keys and values, for decode and for ragged prefill.
///
/// A page outside the cache is never touched, and makes the next synchronization fail.
#[derive(Debug)]
pub struct Attention {
    plan: Plan,
    write: KvWrite,
    decode: TypedKernel<AttentionKernel>,
    prefill: TypedKernel<AttentionKernel>,
    partials: DeviceBuffer<f32>,
    arrivals: DeviceBuffer<u32>,
}

impl Attention {
    /// Loads the kernels and allocates scratch, whose size depends on no batch or context.
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        layout: KvLayout,
        query_heads: usize,
    ) -> Result<Self> {
        let kv_heads = layout.heads as usize;
        let expected = format_args!("a multiple of the {kv_heads} KV heads");
        check::require(
            query_heads.is_multiple_of(kv_heads),
            "the number of query heads",
            query_heads,
            expected,
        )?;
        check::count("the width of a row of heads", query_heads.saturating_mul(MAX_HEAD_SIZE))?;
        let multiprocessors = compiler.context().device().multiprocessors;
        let plan = Plan {
            layout,
            query_heads: query_heads as u32,
            multiprocessors: multiprocessors as u32,
        };
        let size = layout.kernel_size();
        Ok(Self {
            plan,
            write: KvWrite::compile(compiler, layout)?,
            decode: images::load_dependent(compiler, &images::DECODE, &format!("decode_{size}"))?,
            prefill: images::load_dependent(
                compiler,
                &images::PREFILL,
                &format!("prefill_{size}"),
            )?,
            partials: pool.allocate(stream, plan.partials_len())?,
            arrivals: pool.allocate(stream, multiprocessors)?,
        })
    }

    /// Enqueues attention for queries that are ready, over a cache that is complete.
    pub fn execute(&mut self, stream: &Stream, operands: &mut AttentionOperands) -> Result<()> {
        let AttentionOperands { queries, cache, batch, settings, output } = operands;
        let Plan { layout, query_heads, .. } = self.plan;
        let query_stride = query_heads * layout.key_size;
        let heads = params::Heads {
            queries: stream.pointer(queries)?.cast_mut(),
            query_heads,
            query_stride,
            ..HeadTransform::default().without_rows(stream, layout)?
        };
        let params = self.params(
            stream,
            (Operand("queries", queries), heads),
            cache,
            batch,
            settings,
            output,
        )?;
        // SAFETY: `params` was built for this batch. Without keys, only the output is written.
        unsafe { self.attend(stream, batch, params) }
    }

    /// Enqueues the norms, the rotation, the KV write and attention: one launch for a decode batch,
    /// and two for any other.
    pub fn execute_fused(
        &mut self,
        stream: &Stream,
        operands: &mut FusedAttentionOperands,
    ) -> Result<()> {
        let FusedAttentionOperands { projections, transform, cache, batch, settings, output } =
            operands;
        let Plan { layout, query_heads, .. } = self.plan;
        let heads =
            transform.fused(stream, stream.pointer_mut(projections)?, query_heads, layout)?;
        let rows = (Operand("projections", projections), heads);
        let params = self.params(stream, rows, cache, batch, settings, output)?;
        if !batch.is_decode() {
            let append = params::AppendParams { heads, cache: params.cache, batch: params.batch };
            // SAFETY: `params` checked the cache and the projections, and both are borrowed mutably.
            unsafe { self.write.launch(stream, append) }?;
        }
        // SAFETY: `params` was built for this batch, and the cache is borrowed mutably.
        unsafe { self.attend(stream, batch, params) }
    }

    /// Checks every operand. `heads` points into `rows`.
    fn params(
        &mut self,
        stream: &Stream,
        (rows, heads): (Operand<bf16>, params::Heads),
        cache: &KvPages,
        batch: &Batch,
        AttentionSettings { scale, window, sinks }: &AttentionSettings,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<params::AttentionParams> {
        let Plan { layout, query_heads, .. } = self.plan;
        let batch = batch.params(stream, layout)?;
        check::count("rows times query heads", batch.rows as usize * query_heads as usize)?;
        check::positive("the attention scale", *scale)?;
        check::require(*window != Some(0), "the window", 0, "at least 1")?;
        rows.has_shape(batch.rows, heads.query_stride)?.is_aligned()?;
        Operand("output", output)
            .has_shape(batch.rows, query_heads * layout.value_size)?
            .is_aligned()?
            .is_apart_from(&rows)?;
        if let Some(sinks) = sinks {
            Operand("sinks", sinks).has_shape(1, query_heads)?;
        }
        Ok(params::AttentionParams {
            heads,
            cache: cache.params(stream, layout)?,
            batch,
            output: stream.pointer_mut(output)?,
            sinks: params::optional(stream, sinks.as_ref())?,
            partials: stream.pointer_mut(&mut self.partials)?,
            arrivals: stream.pointer_mut(&mut self.arrivals)?,
            scale: *scale,
            window: window.and_then(|window| u32::try_from(window).ok()).unwrap_or(0),
        })
    }

    /// # Safety
    ///
    /// `params` must come from [`Self::params`] for `batch`. If its heads have keys, the cache must
    /// be borrowed mutably.
    unsafe fn attend(
        &self,
        stream: &Stream,
        batch: &Batch,
        params: params::AttentionParams,
    ) -> Result<()> {
        let params::Batch { count, rows, .. } = params.batch;
        let (kernel, config) = if batch.is_decode() {
            (&self.decode, self.plan.decode(count))
        } else {
            (&self.prefill, self.plan.prefill(count, rows))
        };
        // SAFETY: the operands have the batch's rows, and the plan sized the scratch for any launch.
        // A batch lists a page for each of its positions, and the kernels bound the page numbers.
        Ok(unsafe { kernel.launch(stream, config, (params,)) }?)
    }
}

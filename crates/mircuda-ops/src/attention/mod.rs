mod batch;
mod coding;
mod grid;
mod heads;
mod kernels;
mod latent;
mod layout;
mod pages;
mod plan;
mod reach;
mod sequences;
mod settings;
mod write;

use std::ptr;

use crate::check::MAX_HEAD_SIZE;
pub use batch::Batch;
pub use coding::Fp8Coding;
pub use grid::GridRotation;
pub use heads::HeadTransform;
use kernels::{CutKernel, DecodeKernel, PrefillKernel, Scratch};
pub use latent::{
    LatentAppendOperands, LatentAttention, LatentExpansion, LatentOperands, LatentWeights,
};
pub use layout::{KvElement, KvLayout};
use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, bf16};
pub use pages::KvPages;
use plan::{Plan, Rows};
pub use reach::BatchReach;
pub use sequences::{BatchSequence, Padding, Tail};
pub use settings::{AttentionSettings, Sight};
pub use write::KvWrite;

use crate::check::{self, Operand};
use crate::norm::PartNorms;
use crate::{Result, SigmoidGate, params};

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
    /// Each row's queries, then its keys, then its values: for [`Attention::execute_shared`], its
    /// queries alone. The queries may be overwritten.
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

/// Grouped-query attention over paged keys and values, for decode and for ragged prefill.
///
/// A page outside the cache is never touched, and makes the next synchronization fail.
#[derive(Debug)]
pub struct Attention {
    plan: Plan,
    write: KvWrite,
    decode: DecodeKernel,
    decode_rows: DecodeKernel,
    /// Present if any batch takes it.
    decode_paired: Option<DecodeKernel>,
    prefill: PrefillKernel,
    /// Takes its place in deterministic mode.
    cut: Option<CutKernel>,
    scratch: Scratch,
    norms: PartNorms,
    gate: SigmoidGate,
    is_deterministic: bool,
}

impl Attention {
    /// Loads the kernels and allocates scratch, whose size depends on no batch or context. Layers
    /// of one shape can share the result.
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
        let plan = Plan::new(compiler.context(), layout, query_heads as u32);
        let decode = |rows| DecodeKernel::load(compiler, plan, rows);
        let is_paired = plan.rows_for(params::MAX_BATCH_WIDTH) == Rows::Paired;
        Ok(Self {
            plan,
            write: KvWrite::compile(compiler, layout)?,
            decode: decode(Rows::One)?,
            decode_rows: decode(Rows::Few)?,
            decode_paired: is_paired.then(|| decode(Rows::Paired)).transpose()?,
            prefill: PrefillKernel::load(compiler, plan)?,
            cut: plan.has_warpgroups().then(|| CutKernel::load(compiler, plan)).transpose()?,
            scratch: Scratch::new(pool, stream, plan)?,
            norms: PartNorms::compile(compiler)?,
            gate: SigmoidGate::compile(compiler)?,
            is_deterministic: false,
        })
    }

    /// Sets whether a row's output is the same bit for bit in decode, in any prefill chunk and in any
    /// batch. On the portable path decode rows then take the prefill kernel, which does not split a long context.
    #[must_use]
    pub fn with_deterministic(self, is_deterministic: bool) -> Self {
        Self { is_deterministic, ..self }
    }

    /// Enqueues attention for queries that are ready, over a cache that is complete.
    pub fn execute(&mut self, stream: &Stream, operands: &mut AttentionOperands) -> Result<()> {
        let AttentionOperands { queries, cache, batch, settings, output } = operands;
        let Plan { layout, query_heads, .. } = self.plan;
        let rows = stream.pointer(queries)?.cast_mut();
        let heads = HeadTransform::default().queries(stream, rows, query_heads, layout)?;
        let rows =
            (Operand("queries", queries), cache.encode(stream, self.past_gates(heads, settings))?);
        let params = self.params(stream, rows, cache, batch, settings, output)?;
        // SAFETY: `params` was built for this batch. Without keys, only the output is written.
        unsafe { self.attend(stream, batch, settings, params, cache.is_settled_for(batch)) }?;
        self.apply_gates(stream, queries, batch, settings, output)
    }

    /// Enqueues the norms, the rotation, the KV write and attention: one launch for a decode batch or a
    /// padded one. Any other batch, and some in deterministic mode, have their KV write in a launch ahead.
    pub fn execute_fused(
        &mut self,
        stream: &Stream,
        operands: &mut FusedAttentionOperands,
    ) -> Result<()> {
        let Plan { layout, query_heads, .. } = self.plan;
        let rows = stream.pointer_mut(operands.projections)?;
        let heads = operands.transform.fused(stream, rows, query_heads, layout)?;
        self.attend_and_gate(stream, operands, heads)
    }

    /// Like [`execute_fused`](Self::execute_fused), for a layer that has only queries. Another has
    /// written this step's keys and values to the cache.
    pub fn execute_shared(
        &mut self,
        stream: &Stream,
        operands: &mut FusedAttentionOperands,
    ) -> Result<()> {
        let Plan { layout, query_heads, .. } = self.plan;
        let rows = stream.pointer_mut(operands.projections)?;
        let heads = operands.transform.queries(stream, rows, query_heads, layout)?;
        self.attend_and_gate(stream, operands, heads)
    }

    /// Enqueues only the KV write of [`execute_fused`](Self::execute_fused), and leaves the output alone.
    pub fn append(&self, stream: &Stream, operands: &mut FusedAttentionOperands) -> Result<()> {
        let Plan { layout, query_heads, .. } = self.plan;
        let rows = stream.pointer_mut(operands.projections)?;
        let heads = operands.transform.fused(stream, rows, query_heads, layout)?;
        let heads = self.past_gates(heads, operands.settings);
        let params::AttentionParams { heads, cache, batch, .. } =
            self.begin(stream, operands, heads)?;
        let heads = params::Heads { query_heads: 0, ..heads };
        operands.cache.note_write();
        // SAFETY: `begin` checked the cache and the projections, and both are borrowed mutably.
        unsafe { self.write.launch(stream, params::AppendParams { heads, cache, batch }) }
    }

    /// `heads` describes the projections of `operands`, but for any gates.
    fn attend_and_gate(
        &mut self,
        stream: &Stream,
        operands: &mut FusedAttentionOperands,
        heads: params::Heads,
    ) -> Result<()> {
        self.transform_and_attend(stream, operands, self.past_gates(heads, operands.settings))?;
        let FusedAttentionOperands { projections, batch, settings, output, .. } = operands;
        self.apply_gates(stream, projections, batch, settings, output)
    }

    /// The same heads, in rows that end in any gates.
    fn past_gates(&self, heads: params::Heads, settings: &AttentionSettings) -> params::Heads {
        let gates =
            u32::from(settings.is_gated) * self.plan.query_heads * self.plan.layout.value_size;
        let [query_stride, key_stride, value_stride] =
            [heads.query_stride, heads.key_stride, heads.value_stride].map(|stride| stride + gates);
        params::Heads { query_stride, key_stride, value_stride, ..heads }
    }

    fn apply_gates(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        batch: &Batch,
        settings: &AttentionSettings,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        if !settings.is_gated {
            return Ok(());
        }
        self.gate.execute_by_element(stream, input, batch.rows() as u32, output)
    }

    /// Checks the operands, whose projections `heads` describes, and enqueues any norms of whole rows.
    fn begin(
        &self,
        stream: &Stream,
        operands: &mut FusedAttentionOperands,
        heads: params::Heads,
    ) -> Result<params::AttentionParams> {
        let FusedAttentionOperands { projections, transform, cache, batch, settings, output } =
            operands;
        let heads = cache.encode(stream, transform.in_batch(stream, heads, batch)?)?;
        let rows = (Operand("projections", projections), heads);
        let params = self.params(stream, rows, cache, batch, settings, output)?;
        if let Some(norms) = transform.whole_norms(stream, heads, self.plan.layout)? {
            // SAFETY: `params` checked the projections, which are borrowed mutably.
            unsafe { self.norms.launch(stream, norms, params.batch.rows) }?;
        }
        Ok(params)
    }

    fn transform_and_attend(
        &mut self,
        stream: &Stream,
        operands: &mut FusedAttentionOperands,
        heads: params::Heads,
    ) -> Result<()> {
        let params = self.begin(stream, operands, heads)?;
        let FusedAttentionOperands { cache, batch, settings, .. } = operands;
        let is_settled = cache.is_settled_for(batch);
        cache.note_write();
        let decodes_cut = self.cut.as_ref().is_some_and(|cut| cut.decodes(batch));
        if if self.is_deterministic { decodes_cut } else { batch.is_short() } {
            // SAFETY: `params` was built for this batch, and the cache is borrowed mutably.
            return unsafe { self.attend(stream, batch, settings, params, is_settled) };
        }
        let (ahead, heads) = self.divide_transform(stream, params.heads)?;
        let append =
            params::AppendParams { heads: ahead, cache: params.cache, batch: params.batch };
        // SAFETY: `params` checked the cache and the projections, and both are borrowed mutably.
        // The two kernels get parts of the same heads.
        unsafe {
            if ahead.query_heads > 0 || !ahead.keys.is_null() {
                self.write.launch(stream, append)?;
            }
            self.attend(stream, batch, settings, params::AttentionParams { heads, ..params }, false)
        }
    }

    /// The heads as the KV write takes them, and as attention does. One transforms the queries.
    fn divide_transform(
        &self,
        stream: &Stream,
        heads: params::Heads,
    ) -> Result<(params::Heads, params::Heads)> {
        if self.plan.transforms_queries(&heads) {
            let keys_and_values = params::Heads { query_heads: 0, ..heads };
            return Ok((keys_and_values, params::Heads { keys: ptr::null(), ..heads }));
        }
        let Plan { layout, query_heads, .. } = self.plan;
        let ready = HeadTransform::default().queries(stream, heads.queries, query_heads, layout)?;
        Ok((heads, params::Heads { query_stride: heads.query_stride, ..ready }))
    }

    /// Checks every operand. `heads` points into `rows`.
    fn params(
        &self,
        stream: &Stream,
        (rows, heads): (Operand<bf16>, params::Heads),
        cache: &KvPages,
        batch: &Batch,
        AttentionSettings { scale, window, sinks, skipped, sight, .. }: &AttentionSettings,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<params::AttentionParams> {
        let Plan { layout, query_heads, .. } = self.plan;
        check::require(*window != Some(0), "the window", 0, "at least 1")?;
        let (pages, batch) = cache.params(stream, layout, batch, *window)?;
        let [key_scale, value_scale] = cache.coding().scales.unwrap_or([1.0; 2]);
        let rows_or_sequences = batch.rows.max(batch.count) as usize;
        check::count("rows times query heads", rows_or_sequences * query_heads as usize)?;
        check::positive("the attention scale", *scale)?;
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
            cache: pages,
            batch,
            output: stream.pointer_mut(output)?,
            sinks: params::early(stream, sinks.as_ref())?,
            log_weights: ptr::null_mut(),
            group: self.plan.group(),
            scale: scale * key_scale,
            value_scale,
            window: window.and_then(|window| u32::try_from(window).ok()).unwrap_or(0),
            skipped: u32::try_from(*skipped).unwrap_or(u32::MAX),
            sight: *sight as u32,
        })
    }

    /// Gives each sequence to the kernel that suits its rows.
    ///
    /// # Safety
    ///
    /// `params` must come from [`Self::params`] for `batch`. If its heads have keys, the cache must
    /// be borrowed mutably.
    unsafe fn attend(
        &mut self,
        stream: &Stream,
        batch: &Batch,
        settings: &AttentionSettings,
        params: params::AttentionParams,
        is_cache_settled: bool,
    ) -> Result<()> {
        let decoding = if self.is_deterministic { 0 } else { batch.decoding() };
        let (prefilling, sight) = (params.batch.count - decoding, settings.sight);
        let is_possible = sight == Sight::Causal || prefilling == 0;
        check::require(
            is_possible,
            "the sight",
            format_args!("{sight:?}"),
            "causal for this batch",
        )?;
        if prefilling > 0 {
            let min_rows = if self.is_deterministic { 1 } else { 2 };
            let ends = params::optional(stream, batch.ends().filter(|_| settings.looks_ahead))?;
            let params = params::PrefillParams {
                is_cache_settled: is_cache_settled.into(),
                ..PrefillKernel::params(params, ends, min_rows)
            };
            // SAFETY: the caller's promise. A batch has an end for each row, or none.
            unsafe {
                match self.cut.as_ref().filter(|_| self.is_deterministic) {
                    Some(cut) => cut.launch(stream, &mut self.scratch, batch, params),
                    None => self.prefill.launch(stream, params, prefilling),
                }
            }?;
        }
        if decoding > 0 {
            let is_plain = params.batch.width == 1 && params.skipped == 0 && sight == Sight::Causal;
            let decode = match (self.plan.rows_for(params.batch.width), &self.decode_paired) {
                _ if is_plain => &self.decode,
                (Rows::Paired, Some(paired)) => paired,
                _ => &self.decode_rows,
            };
            // SAFETY: the caller's promise.
            unsafe {
                decode.launch(stream, &mut self.scratch, params, decoding, is_cache_settled)
            }?;
        }
        Ok(())
    }
}

mod absorbed;
mod expanded;
mod weights;
mod work;

use std::ptr;

use absorbed::Absorbed;
use expanded::Expanded;
use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, Turns, TypedKernel, bf16, cuda_export};
use mircuda_types::LatentShape;
pub use weights::{LatentExpansion, LatentWeights};
use work::Work;

use super::{Batch, KvLayout, KvPages};
use crate::check::{self, Operand};
use crate::{NormWeight, Result, RopeTable, embedded, params};

cuda_export!(AppendKernel = "append_latents"(params: params::LatentAppendParams));

/// The operands of [`LatentAttention::append`].
#[derive(Debug)]
pub struct LatentAppendOperands<'a> {
    /// Each row has its queries or what they are made of, its latent, and the part of its key that turns.
    pub projections: &'a DeviceBuffer<bf16>,
    /// The layer's own.
    pub weights: &'a LatentWeights,
    /// Receives this step's tokens.
    pub cache: &'a mut KvPages,
    /// The sequences.
    pub batch: &'a Batch,
    /// The first part of each row, after any norm. Its width is a multiple of 8.
    pub queries: &'a mut DeviceBuffer<bf16>,
}

/// The operands of [`LatentAttention::execute`].
#[derive(Debug)]
pub struct LatentOperands<'a> {
    /// `[rows, heads, key_size]`, not yet turned. They may be overwritten.
    pub queries: &'a mut DeviceBuffer<bf16>,
    /// The layer's own.
    pub weights: &'a LatentWeights,
    /// Holds every token of the batch, this step's included.
    pub cache: &'a KvPages,
    /// The sequences. Their rows see as far as any [ends](Batch::set_ends) say.
    pub batch: &'a Batch,
    /// `[rows, heads, value_size]`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Multi-head latent attention over pages, for decode and for ragged prefill.
///
/// The pages have one head of [`half_size`](LatentShape::half_size). In FP8, the key's scale is that of the
/// turned part, and the value's that of the latent. A page outside the cache is never touched, and makes the
/// next synchronization fail.
#[derive(Debug)]
pub struct LatentAttention {
    shape: LatentShape,
    layout: KvLayout,
    max_rows: usize,
    append: TypedKernel<AppendKernel>,
    absorbed: Absorbed,
    expanded: Option<Expanded>,
    scratch: DeviceBuffer<bf16>,
    turns: Turns,
    is_deterministic: bool,
}

impl LatentAttention {
    /// A sequence with this many rows in a step has its keys and values expanded. That halves the work of
    /// each row, at a cost for each token of the context.
    pub const EXPANDING_ROWS: usize = 256;

    /// Refuses heads that the kernels cannot take. All sizes are multiples of 8: the turned part up to
    /// 64, and a latent, a key and a value up to 512.
    pub fn check(shape: LatentShape) -> Result<()> {
        weights::check_shape(shape)
    }

    /// Loads the kernels and allocates scratch for steps of up to `max_rows`, over any context. Layers of one
    /// shape can share the result.
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        (shape, layout): (LatentShape, KvLayout),
        max_rows: usize,
    ) -> Result<Self> {
        Self::check(shape)?;
        check::count("rows times heads", max_rows.saturating_mul(shape.heads))?;
        let half = shape.half_size() as u32;
        let fits = [layout.heads, layout.key_size, layout.value_size] == [1, half, half];
        check::require(fits, "the cache", layout, format_args!("one head of {half} + {half}"))?;
        let expanded = (max_rows >= Self::EXPANDING_ROWS)
            .then(|| Expanded::prepare(compiler, pool, stream, shape, max_rows));
        Ok(Self {
            shape,
            layout,
            max_rows,
            append: embedded::load_dependent(compiler, &embedded::LATENT_ROWS, "append_latents")?,
            absorbed: Absorbed::prepare(compiler, pool, stream, shape, layout.element)?,
            expanded: expanded.transpose()?,
            scratch: pool.allocate(stream, Self::scratch_len(shape, max_rows))?,
            turns: Turns::new(),
            is_deterministic: false,
        })
    }

    /// At least the device memory that [`prepare`](Self::prepare) allocates for a [valid](Self::check) shape.
    pub fn scratch_bytes(shape: LatentShape, max_rows: usize) -> usize {
        let shared = Self::scratch_len(shape, max_rows).saturating_mul(size_of::<bf16>());
        shared
            .saturating_add(Absorbed::bytes(shape))
            .saturating_add(Expanded::bytes(shape, max_rows))
    }

    fn scratch_len(shape: LatentShape, rows: usize) -> usize {
        let expanded =
            if rows < Self::EXPANDING_ROWS { 0 } else { Expanded::scratch_len(shape, rows) };
        Absorbed::scratch_len(shape, rows).max(expanded)
    }

    /// Sets whether a row's output is the same bit for bit in decode, in any prefill chunk and in any
    /// batch. No context is then split or expanded.
    #[must_use]
    pub fn with_deterministic(self, is_deterministic: bool) -> Self {
        Self { is_deterministic, ..self }
    }

    /// Enqueues both norms, the key's rotation and the write to the cache, in one launch.
    pub fn append(&self, stream: &Stream, operands: &mut LatentAppendOperands) -> Result<()> {
        let LatentAppendOperands { projections, weights, cache, batch, queries } = operands;
        let (latents, batch) = self.cache_params(stream, weights, cache, batch)?;
        let (source, target) = (Operand("projections", projections), Operand("queries", queries));
        let query_size = target.is_aligned()?.is_apart_from(&source)?.rows(batch.rows)?;
        check::require(
            query_size.is_multiple_of(8),
            "the width of the queries",
            query_size,
            "a multiple of 8",
        )?;
        source.has_shape(batch.rows, query_size + self.shape.kept_size() as u32)?.is_aligned()?;
        let params = params::LatentAppendParams {
            projections: stream.pointer(projections)?,
            queries: stream.pointer_mut(queries)?,
            query_norm: NormWeight::params(weights.query_norm.as_ref(), stream, query_size)?,
            norm: NormWeight::params(Some(&weights.norm), stream, latents.size)?,
            cache: latents,
            batch,
            overflow: cache.coding().scales.map_or(batch.fault, |_| ptr::null_mut()),
            query_size,
        };
        cache.note_write();
        // SAFETY: block r touches row r. The cache is borrowed mutably, the batch lists a page for each of
        // its positions, and the kernel bounds the page numbers.
        Ok(unsafe { self.append.launch(stream, embedded::blocks(batch.rows, 256, 0), (params,)) }?)
    }

    /// Enqueues attention over a cache that is complete: four launches for a decode batch or a padded one.
    pub fn execute(&mut self, stream: &Stream, operands: &mut LatentOperands) -> Result<()> {
        let (turns, scratch) = (self.turns.clone(), self.scratch.view(..)?);
        turns.take(stream, || {
            let work = self.work(stream, operands, &scratch)?;
            let (mut expanded, min_rows) = match self.is_deterministic {
                true => (None, 1),
                false => {
                    (self.expanded.as_mut().filter(|_| work.skipped == 0), work.batch.width + 1)
                }
            };
            let mut first = 0;
            for (index, sequence) in work.entries.iter().enumerate() {
                if let Some(expanded) =
                    expanded.as_mut().filter(|_| sequence.rows as usize >= Self::EXPANDING_ROWS)
                {
                    // SAFETY: the work was just checked.
                    unsafe {
                        self.absorbed.launch(stream, &work, first..index, min_rows)?;
                        expanded.launch(stream, &work, index)?;
                    }
                    first = index + 1;
                }
            }
            // SAFETY: the work was just checked.
            unsafe { self.absorbed.launch(stream, &work, first..work.entries.len(), min_rows) }
        })
    }

    fn work<'a>(
        &self,
        stream: &Stream,
        operands: &'a mut LatentOperands,
        scratch: &'a DeviceBuffer<bf16>,
    ) -> Result<Work<'a>> {
        let LatentOperands { ref mut queries, weights, cache, batch, ref mut output } = *operands;
        let (shape, (latents, lists)) =
            (self.shape, self.cache_params(stream, weights, cache, batch)?);
        let (heads, source) = (shape.heads as u32, Operand("queries", queries));
        check::at_most("the number of rows", batch.rows().max(batch.sequences()), self.max_rows)?;
        check::positive("the attention scale", weights.scale)?;
        source.has_shape(lists.rows, heads * shape.key_size() as u32)?.is_aligned()?;
        Operand("output", output)
            .has_shape(lists.rows, heads * shape.value_size as u32)?
            .is_aligned()?
            .is_apart_from(&source)?;
        let (values, plain_size) = (stream.pointer_mut(queries)?, shape.plain_size as u32);
        Ok(Work {
            queries: params::LatentQueries { values, heads, plain_size },
            expansion: &weights.expansion,
            cache: latents,
            batch: lists,
            entries: batch.entries(),
            ends: params::optional(stream, batch.ends())?,
            scale: weights.scale,
            skipped: u32::try_from(weights.skipped).unwrap_or(u32::MAX),
            output: stream.pointer_mut(output)?,
            scratch,
        })
    }

    fn cache_params(
        &self,
        stream: &Stream,
        LatentWeights { expansion, rope, .. }: &LatentWeights,
        cache: &KvPages,
        batch: &Batch,
    ) -> Result<(params::Latents, params::Batch)> {
        let (shape, given) = (self.shape, expansion.shape);
        check::require(
            given == shape,
            "the expansion",
            format_args!("{given:?}"),
            format_args!("{shape:?}"),
        )?;
        let (size, turned_size) = (shape.latent_size as u32, shape.rotary_size as u32);
        let rotation = RopeTable::params(Some(rope), stream, turned_size)?;
        let (pairs, all) = (rotation.pairs, turned_size / 2);
        check::require(pairs == all, "the number of RoPE frequencies", pairs, all)?;
        check::require(
            rope.axes().is_none(),
            "the RoPE of latents",
            "one with axes",
            "one without",
        )?;
        let (pages, batch) = cache.params(stream, self.layout, batch, None)?;
        let [turned_scale, scale] = cache.coding().scales.unwrap_or([1.0; 2]);
        Ok((params::Latents { pages, size, turned_size, scale, turned_scale, rotation }, batch))
    }
}

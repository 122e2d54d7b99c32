//! Attention on keys and values that are made from the latents, a stretch of the context at a time.

use std::ops::Range;
use std::ptr;

use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, TypedKernel, bf16, cuda_export};
use mircuda_types::LatentShape;

use super::work::Work;
use crate::attention::kernels::PrefillKernel;
use crate::attention::plan::Plan;
use crate::attention::{HeadTransform, KvLayout};
use crate::{Epilogue, Linear, Result, WeightLayout, embedded, params};

cuda_export!(GatherKernel = "gather_latents"(params: params::GatherParams));
cuda_export!(MixKernel = "mix_attention"(params: params::MixParams));

/// A shorter stretch would spend too much on its launches.
const MIN_STRETCH: usize = 8192;
const STRETCH_WORDS: usize = size_of::<params::Stretch>() / size_of::<u32>();
const WARPS: u32 = 8;

#[derive(Debug)]
pub(super) struct Expanded {
    shape: LatentShape,
    /// A stretch's keys and values, as pages of one token.
    layout: KvLayout,
    gather: TypedKernel<GatherKernel>,
    keys: Linear,
    values: Linear,
    prefill: PrefillKernel,
    mix: TypedKernel<MixKernel>,
    pages: DeviceBuffer<u32>,
    /// The stretch as a batch, and then the end of each row's keys.
    description: DeviceBuffer<u32>,
    /// Those of the stretches so far, and then those of the next.
    log_weights: DeviceBuffer<f32>,
}

/// The tokens of a stretch. The last holds all of a step's rows.
fn stretch(rows: usize) -> usize {
    rows.saturating_mul(2).max(MIN_STRETCH)
}

impl Expanded {
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        shape: LatentShape,
        rows: usize,
    ) -> Result<Self> {
        let (heads, tokens) = (shape.heads, stretch(rows));
        let layout = KvLayout::new(1, tokens, heads, shape.key_size(), shape.value_size)?;
        let linear = |size| {
            Linear::compile(
                compiler,
                WeightLayout::new(heads * size, shape.kept_size())?,
                Epilogue::new(),
            )
        };
        Ok(Self {
            shape,
            layout,
            gather: embedded::load_dependent(compiler, &embedded::LATENT_ROWS, "gather_latents")?,
            keys: linear(shape.key_size())?,
            values: linear(shape.value_size)?,
            prefill: PrefillKernel::load(
                compiler,
                Plan::new(compiler.context(), layout, heads as u32),
            )?,
            mix: embedded::load_dependent(compiler, &embedded::LATENT_ROWS, "mix_attention")?,
            pages: pool.upload(stream, &Vec::from_iter(0..tokens as u32))?,
            description: pool.allocate(stream, STRETCH_WORDS + rows)?,
            log_weights: pool.allocate(stream, 2 * rows * heads)?,
        })
    }

    pub fn bytes(shape: LatentShape, rows: usize) -> usize {
        let words = rows.saturating_mul(1 + 2 * shape.heads).saturating_add(stretch(rows));
        words.saturating_add(STRETCH_WORDS).saturating_mul(size_of::<u32>())
    }

    /// The elements of shared scratch that it needs.
    pub fn scratch_len(shape: LatentShape, rows: usize) -> usize {
        Self::parts(shape, stretch(rows), rows).into_iter().fold(0, usize::saturating_add)
    }

    /// The lengths of a stretch's latents, keys and values, and of the result of attending to it.
    fn parts(shape: LatentShape, tokens: usize, rows: usize) -> [usize; 4] {
        let (keys, values) = (shape.heads * shape.key_size(), shape.heads * shape.value_size);
        [(tokens, shape.kept_size()), (tokens, keys), (tokens, values), (rows, values)]
            .map(|(count, width)| count.saturating_mul(width))
    }

    /// Enqueues all for sequence number `index`.
    ///
    /// # Safety
    ///
    /// `work` must have been checked against this shape and these rows.
    pub unsafe fn launch(&mut self, stream: &Stream, work: &Work, index: usize) -> Result<()> {
        let (sequence, tokens) = (work.entries[index], self.layout.page_count);
        for end in (1..=sequence.length).rev().step_by(tokens as usize) {
            // SAFETY: the caller's promise. The stretch is no longer than the layout.
            unsafe { self.take(stream, work, index, end.saturating_sub(tokens)..end) }?;
        }
        Ok(())
    }

    /// The stretch that ends the context must come first. It turns the queries and starts the output.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`], with no more `tokens` than the layout has.
    unsafe fn take(
        &mut self,
        stream: &Stream,
        work: &Work,
        index: usize,
        tokens: Range<u32>,
    ) -> Result<()> {
        let (shape, sequence, mut end) = (self.shape, work.entries[index], 0);
        let is_first = tokens.end == sequence.length;
        let [latents, keys, values, part] =
            Self::parts(shape, tokens.len(), sequence.rows as usize).map(|len| {
                end += len;
                work.scratch.view(end - len..end)
            });
        let (mut latents, mut keys, mut values) = (latents?, keys?, values?);
        let description = stream.pointer_mut(&mut self.description)?;
        let unturned = if is_first { work.queries.values } else { ptr::null_mut() };
        let gather = params::GatherParams {
            cache: work.cache,
            batch: work.batch_of(&(index..index + 1)),
            expected: sequence,
            queries: params::LatentQueries { values: unturned, ..work.queries },
            ends: work.ends,
            output: stream.pointer_mut(&mut latents)?,
            stretch: description.cast(),
            stretch_ends: description.wrapping_add(STRETCH_WORDS),
            begin: tokens.start,
            end: tokens.end,
        };
        // SAFETY: a warp reads one token that the batch lists, and touches one of the sequence's rows.
        unsafe {
            self.gather.launch(stream, warps(sequence.rows.max(tokens.len() as u32)), (gather,))
        }?;
        self.keys.execute(stream, &latents, &work.expansion.keys, &mut keys)?;
        self.values.execute(stream, &latents, &work.expansion.values, &mut values)?;

        let (queries, log_weights) =
            (sequence.rows * self.layout.heads, stream.pointer_mut(&mut self.log_weights)?);
        let total = work.row(work.output, sequence.first_row, shape.value_size);
        let (output, own_weights) = match is_first {
            true => (total, log_weights),
            false => (stream.pointer_mut(&mut part?)?, log_weights.wrapping_add(queries as usize)),
        };
        let attention = self.attention(stream, work, &gather, [&keys, &values])?;
        let attention = params::AttentionParams { output, log_weights: own_weights, ..attention };
        let prefill = PrefillKernel::params(attention, gather.stretch_ends, 1);
        // SAFETY: both products waited for the gather, so its batch is complete. That has the sequence's
        // rows, and the tokens that were just expanded.
        unsafe { self.prefill.launch(stream, prefill, 1) }?;
        if is_first {
            return Ok(());
        }
        let size = self.layout.value_size;
        let mix = params::MixParams {
            part: output,
            part_log_weights: own_weights,
            total,
            log_weights,
            queries,
            size,
        };
        // SAFETY: a warp touches one query's values and weight, in buffers that have all of them.
        Ok(unsafe { self.mix.launch(stream, warps(queries), (mix,)) }?)
    }

    /// Describes attention to the stretch that `gather` took, but for its results.
    fn attention(
        &self,
        stream: &Stream,
        work: &Work,
        gather: &params::GatherParams,
        [keys, values]: [&DeviceBuffer<bf16>; 2],
    ) -> Result<params::AttentionParams> {
        let (layout, params::Sequence { first_row, rows, .. }) = (self.layout, gather.expected);
        let queries = work.row(work.queries.values, first_row, self.shape.key_size());
        let halves =
            [stream.pointer(keys)?, stream.pointer(values)?].map(|half| half.cast_mut().cast());
        let entry =
            gather.stretch.wrapping_byte_add(std::mem::offset_of!(params::Stretch, sequence));
        Ok(params::AttentionParams {
            heads: HeadTransform::default().queries(stream, queries, layout.heads, layout)?,
            cache: layout.params(halves, layout.heads),
            batch: params::Batch {
                sequences: entry.cast(),
                tails: ptr::null(),
                pages: stream.early_pointer(&self.pages)?,
                uploaded: gather.stretch.cast(),
                fault: work.batch.fault,
                count: 1,
                rows,
                decoding: 0,
                width: 1,
                columns: 1,
            },
            output: ptr::null_mut(),
            sinks: ptr::null(),
            log_weights: ptr::null_mut(),
            group: 1,
            scale: work.scale,
            value_scale: 1.0,
            window: 0,
            skipped: 0,
            sight: params::SIGHT_CAUSAL,
        })
    }
}

fn warps(count: u32) -> mircuda::LaunchConfig {
    embedded::blocks(count.div_ceil(WARPS), WARPS * 32, 0)
}

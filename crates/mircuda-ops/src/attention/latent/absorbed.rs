//! Attention on the latents themselves. A query passes through its key's matrix first, and its result
//! through its value's.

use std::ops::Range;
use std::ptr;

use mircuda::{
    Compiler, DeviceBuffer, LaunchConfig, MemoryPool, Stream, TypedKernel, bf16, cuda_export,
};
use mircuda_types::{KvElement, LatentShape};

use super::work::Work;
use crate::params::{
    self, HEAD_PRODUCT_FEATURES, HEAD_PRODUCT_PADDING, HEAD_PRODUCT_TOKENS, LATENT_TILE,
};
use crate::{Result, embedded};

cuda_export!(AttendKernel = "latent_decode_bf16"(params: params::LatentParams));
cuda_export!(ProductKernel = "head_product_256"(params: params::HeadProductParams));

/// Contexts are cut into a share for each multiprocessor, up to this many.
const MAX_SHARES: u32 = 256;
/// The results of all their queries.
const PARTS: usize = 2 * (MAX_SHARES * LATENT_TILE) as usize;
/// The blocks of a merge that fill a GPU.
const MERGING_BLOCKS: u32 = 384;

#[derive(Debug)]
pub(super) struct Absorbed {
    shape: LatentShape,
    absorb: HeadProduct,
    decode: TypedKernel<AttendKernel>,
    prefill: TypedKernel<AttendKernel>,
    merge: TypedKernel<AttendKernel>,
    project: HeadProduct,
    shares: u32,
    /// The results of splits, and their log weights.
    parts: DeviceBuffer<bf16>,
    log_weights: DeviceBuffer<f32>,
}

impl Absorbed {
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        shape: LatentShape,
        element: KvElement,
    ) -> Result<Self> {
        let load = |symbol: &str| embedded::load_dependent(compiler, &embedded::LATENT, symbol);
        let multiprocessors = compiler.context().device().multiprocessors as u32;
        Ok(Self {
            shape,
            absorb: HeadProduct::load(compiler, shape.plain_size)?,
            decode: load(&format!("latent_decode_{element}"))?,
            prefill: load(&format!("latent_prefill_{element}"))?,
            merge: load("merge_latents")?,
            project: HeadProduct::load(compiler, shape.latent_size)?,
            shares: multiprocessors.min(MAX_SHARES),
            parts: pool.allocate(stream, PARTS * shape.latent_size)?,
            log_weights: pool.allocate(stream, PARTS)?,
        })
    }

    pub fn bytes(shape: LatentShape) -> usize {
        PARTS * (shape.latent_size * size_of::<bf16>() + size_of::<f32>())
    }

    /// The elements of shared scratch that it needs.
    pub fn scratch_len(shape: LatentShape, rows: usize) -> usize {
        rows.saturating_mul(shape.heads * shape.latent_size)
    }

    /// Enqueues all for some neighbouring `sequences`. Those with fewer than `min_rows` may be split.
    ///
    /// # Safety
    ///
    /// `work` must have been checked against this shape and element.
    pub unsafe fn launch(
        &mut self,
        stream: &Stream,
        work: &Work,
        sequences: Range<usize>,
        min_rows: u32,
    ) -> Result<()> {
        let (shape, rows) = (self.shape, work.rows_of(&sequences));
        if rows.is_empty() {
            return Ok(());
        }
        let params = self.params(stream, work, &sequences, min_rows)?;
        let latents = work.row(params.absorbed, rows.start, shape.latent_size);
        let absorb = params::HeadProductParams {
            input: work.row(work.queries.values, rows.start, shape.key_size()),
            weight: stream.early_pointer(&work.expansion.transposed_keys)?,
            output: latents,
            rows: rows.len() as u32,
            heads: shape.heads as u32,
            features: shape.latent_size as u32,
            columns: shape.plain_size as u32,
            input_stride: shape.key_size() as u32,
            weight_stride: shape.plain_size as u32,
        };
        // SAFETY: the rows lie within buffers of the batch's rows, and the matrices have this shape.
        unsafe {
            self.absorb.launch(stream, absorb)?;
            self.attend(stream, params, &work.entries[sequences], absorb.rows)?;
            let project = params::HeadProductParams {
                input: latents,
                weight: stream.early_pointer(&work.expansion.value_rows)?,
                output: work.row(work.output, rows.start, shape.value_size),
                features: shape.value_size as u32,
                columns: shape.latent_size as u32,
                input_stride: shape.latent_size as u32,
                weight_stride: shape.kept_size() as u32,
                ..absorb
            };
            self.project.launch(stream, project)
        }
    }

    fn params(
        &mut self,
        stream: &Stream,
        work: &Work,
        sequences: &Range<usize>,
        min_rows: u32,
    ) -> Result<params::LatentParams> {
        Ok(params::LatentParams {
            queries: work.queries,
            absorbed: stream.pointer_mut(&mut work.scratch.view(..)?)?,
            parts: stream.pointer_mut(&mut self.parts)?,
            ends: work.ends,
            cache: work.cache,
            batch: work.batch_of(sequences),
            splitting: params::Splitting {
                partials: stream.pointer_mut(&mut self.log_weights)?,
                arrivals: ptr::null_mut(),
                budget: (self.shares / teams(self.shape, work.batch.width)).max(1),
                min_share: LATENT_TILE,
                max_whole: LATENT_TILE,
                max_count: params::LATENT_MAX_SPLITS,
            },
            scale: work.scale,
            min_rows,
            skipped: work.skipped,
        })
    }

    /// # Safety
    ///
    /// `params` must come from [`Self::params`] for these `sequences`, which have so many `rows`.
    unsafe fn attend(
        &self,
        stream: &Stream,
        params: params::LatentParams,
        sequences: &[params::Sequence],
        rows: u32,
    ) -> Result<()> {
        let (count, heads) = (params.batch.count, self.shape.heads as u32);
        let blocks = |count| embedded::blocks(count, 256, params::LATENT_SHARED_BYTES);
        let mut launches = Vec::new();
        if params.min_rows == 1 || sequences.iter().any(|sequence| sequence.rows >= params.min_rows)
        {
            launches.push((&self.prefill, blocks(rows * heads / LATENT_TILE + count)));
        }
        if params.min_rows > 1 && params.batch.decoding > 0 {
            let teams = teams(self.shape, params.batch.width);
            launches.push((&self.decode, blocks((count + params.splitting.budget - 1) * teams)));
            let grid = (count, (MERGING_BLOCKS / count).max(1), 1);
            launches.push((
                &self.merge,
                LaunchConfig { grid, ..embedded::blocks(1, params::LATENT_MERGE_THREADS, 0) },
            ));
        }
        for (kernel, config) in launches {
            // SAFETY: the parts were sized for any budget. A batch lists a page for each of its positions,
            // and the kernels bound the page numbers and the rows.
            unsafe { kernel.launch(stream, config, (params,)) }?;
        }
        Ok(())
    }
}

/// The blocks that share the heads of `width` rows.
fn teams(shape: LatentShape, width: u32) -> u32 {
    (shape.heads as u32 * width).div_ceil(LATENT_TILE)
}

#[derive(Debug)]
struct HeadProduct {
    kernel: TypedKernel<ProductKernel>,
    /// The most that its kernel takes.
    columns: u32,
}

impl HeadProduct {
    fn load(compiler: &Compiler, columns: usize) -> Result<Self> {
        let columns = if columns <= 256 { 256 } else { 512 };
        let symbol = format!("head_product_{columns}");
        Ok(Self {
            kernel: embedded::load_dependent(compiler, &embedded::HEAD_PRODUCT, &symbol)?,
            columns,
        })
    }

    /// # Safety
    ///
    /// `params` must describe live, aligned buffers, with the columns that it was loaded for.
    unsafe fn launch(&self, stream: &Stream, params: params::HeadProductParams) -> Result<()> {
        let params::HeadProductParams { rows, heads, features, .. } = params;
        let config = LaunchConfig {
            grid: (
                rows.div_ceil(HEAD_PRODUCT_TOKENS),
                heads,
                features.div_ceil(HEAD_PRODUCT_FEATURES),
            ),
            block: (HEAD_PRODUCT_FEATURES / 16 * 32, 1, 1),
            shared_memory_bytes: rows.min(HEAD_PRODUCT_TOKENS)
                * (2 * self.columns + HEAD_PRODUCT_PADDING),
        };
        // SAFETY: a block stays within its rows, its head and its features.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

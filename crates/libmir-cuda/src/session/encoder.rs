use std::sync::Arc;

use libmir_models::{AttentionSpec, Checkpoint, Image, VisionSpec};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{
    Attention, Batch, BatchSequence, CutOperands, FusedAttentionOperands, GridRotation,
    HeadTransform, KvLayout, KvPages, LinearInput, PatchGrid, Patches, PoolOperands, StagedBuffer,
};

use super::activations::{Activations, first_rows};
use crate::model::{FeedForward, Layer, Tower};
use crate::{CudaBackend, Result};

const PAGE_SIZE: usize = 128;

/// A vision tower with the memory to encode one image at a time.
///
/// A session of a model with a tower has its own. This one needs no decoder, and its rows can
/// enter any session as the content of a span.
#[derive(Debug)]
pub struct CudaImageEncoder {
    backend: CudaBackend,
    tower: Arc<Tower>,
    patches: Patches,
    rotation: GridRotation,
    attention: Attention,
    /// The image as one sequence, each of whose rows sees to its end.
    batch: Batch,
    /// No layer's keys and values outlive it, so all layers use the same pages.
    cache: KvPages,
    activations: Activations,
    pixels: StagedBuffer<u8>,
    flattened: DeviceBuffer<bf16>,
    pooled: DeviceBuffer<bf16>,
}

impl CudaImageEncoder {
    /// Loads the tower alone, of a checkpoint [with vision](Checkpoint::with_vision).
    pub fn load(backend: &CudaBackend, checkpoint: &Checkpoint) -> Result<Self> {
        Self::new(backend, Tower::load(backend, checkpoint)?.into())
    }

    pub(super) fn new(backend: &CudaBackend, tower: Arc<Tower>) -> Result<Self> {
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let (spec, rows, layout) = (&tower.spec, tower.max_patches(), kv_layout(&tower)?);
        let query_heads = spec.layers[0].attention.query_heads;
        let bytes = rows * tower.patch_projection.input_features;
        Ok(Self {
            backend: backend.clone(),
            patches: Patches::compile(compiler)?,
            rotation: GridRotation::compile(compiler, layout, query_heads)?,
            attention: Attention::prepare(compiler, pool, stream, layout, query_heads)?,
            batch: Batch::new(pool, stream, PAGE_SIZE, 1, rows.div_ceil(PAGE_SIZE), rows)?,
            cache: KvPages::allocate(pool, stream, layout)?,
            activations: Activations::new(backend, &tower.layers, spec.hidden_size, rows, false)?,
            pixels: StagedBuffer::new(pool, stream, bytes)?,
            flattened: pool.allocate(stream, bytes)?,
            pooled: pool.allocate(stream, spec.max_tokens * spec.hidden_size)?,
            tower,
        })
    }

    /// The large buffers of [`new`](Self::new).
    pub(super) fn bytes(tower: &Tower) -> Result<usize> {
        let (spec, rows) = (&tower.spec, tower.max_patches());
        Ok(Activations::bytes(&tower.layers, spec.hidden_size, rows)
            + kv_layout(tower)?.page_bytes() * rows.div_ceil(PAGE_SIZE)
            + rows * tower.patch_projection.input_features * (1 + size_of::<bf16>())
            + spec.max_tokens * spec.hidden_size * size_of::<bf16>())
    }

    /// What it computes.
    pub fn spec(&self) -> &VisionSpec {
        &self.tower.spec
    }

    /// Enqueues the encoding, on the back end's stream. `output` is `[image.tokens(), the decoder's
    /// hidden size]`.
    pub fn encode(&mut self, image: &Image, output: &mut DeviceBuffer<bf16>) -> Result<()> {
        let tower = Arc::clone(&self.tower);
        image.check(&tower.spec)?;
        let sides = [image.width(), image.height()].map(|side| side / tower.spec.patch_size);
        let (grid, rows) = (PatchGrid::new(sides[0], sides[1])?, sides[0] * sides[1]);
        self.describe(rows)?;
        self.embed(image, grid, sides)?;
        for layer in &tower.layers {
            self.layer(layer, grid, rows)?;
        }
        self.project(grid, rows, image.tokens(), output)
    }

    fn describe(&mut self, rows: usize) -> Result<()> {
        let pages: Vec<_> = (0..rows.div_ceil(PAGE_SIZE) as u32).collect();
        let sequence = BatchSequence { rows, length: rows, pages: &pages };
        self.batch.upload(self.backend.stream(), &[sequence], &vec![rows as u32; rows])?;
        Ok(self.batch.set_ends(self.batch.payload()?.view(..rows)?)?)
    }

    fn embed(&mut self, image: &Image, grid: PatchGrid, [columns, rows]: [usize; 2]) -> Result<()> {
        let Self { backend, tower, activations, .. } = self;
        let (stream, width) = (backend.stream(), tower.spec.hidden_size);
        let mut patches = self.flattened.view(..image.pixels().len())?;
        let mut residual = activations.residual(columns * rows)?;
        activations.norm_ahead(None, columns * rows)?;
        let [across, down] = &tower.positions;
        let mut operands = CutOperands {
            pixels: &self.pixels.write(stream, image.pixels())?,
            patch_size: tower.spec.patch_size,
            embeddings: [&first_rows(across, columns, width)?, &first_rows(down, rows, width)?],
            patches: &mut patches,
            positions: &mut residual,
        };
        self.patches.cut(stream, grid, &mut operands)?;
        let input = LinearInput::new(&patches, &mut activations.scratch);
        tower.patch_projection.execute(stream, input, &mut residual)
    }

    fn layer(&mut self, layer: &Layer, grid: PatchGrid, rows: usize) -> Result<()> {
        let (stream, activations) = (self.backend.stream(), &mut self.activations);
        let mut projections = activations.enter(stream, &layer.attention, rows)?;
        self.rotation.execute(stream, grid, &layer.transform, &mut projections)?;
        let mut attended = activations.attended(&layer.attention, rows)?;
        let mut operands = FusedAttentionOperands {
            projections: &mut projections,
            transform: &HeadTransform::default(),
            cache: &mut self.cache,
            batch: &self.batch,
            settings: &layer.settings,
            output: &mut attended,
        };
        self.attention.execute_fused(stream, &mut operands)?;
        let next = layer.feed_forward_entrance();
        activations.leave(stream, &layer.attention, &attended, rows, next)?;
        if let FeedForward::Dense(mlp) = &layer.feed_forward {
            let activated = activations.enter(stream, mlp, rows)?;
            activations.leave(stream, mlp, &activated, rows, None)?;
        }
        Ok(())
    }

    fn project(
        &mut self,
        grid: PatchGrid,
        rows: usize,
        tokens: usize,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let Self { backend, tower, activations, .. } = self;
        let (stream, norm) = (backend.stream(), Some(&tower.final_norm));
        let mut pooled = first_rows(&self.pooled, tokens, tower.spec.hidden_size)?;
        let mut operands = PoolOperands {
            input: &activations.residual(rows)?,
            size: tower.spec.pool_size,
            scale: tower.spec.pooled_scale,
            standardization: tower.standardization.as_ref().map(<[_; 2]>::each_ref),
            output: &mut pooled,
        };
        self.patches.pool(stream, grid, &mut operands)?;
        let input = LinearInput::new(&pooled, &mut activations.scratch).with_norm(norm);
        tower.projection.execute(stream, input, output)
    }
}

fn kv_layout(tower: &Tower) -> Result<KvLayout> {
    let AttentionSpec { kv_heads, head_size, .. } = tower.spec.layers[0].attention;
    let pages = tower.max_patches().div_ceil(PAGE_SIZE);
    Ok(KvLayout::new(PAGE_SIZE, pages, kv_heads, head_size, head_size)?)
}

use std::sync::Arc;

use libmir_models::{Checkpoint, Image, VisionSpec};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{
    Attention, Batch, BatchSequence, CutOperands, FusedAttentionOperands, GridRotation,
    HeadTransform, KvPages, PatchGrid, Patches, PoolOperands, StagedBuffer,
};

use super::activations::{Residual, first_rows};
use super::branches::Branches;
use crate::backend::CudaBackend;
use crate::error::{Error, Result};
use crate::model::{Layer, Mixing, Tower};
use crate::plan::sizes::{IMAGE_PAGE_SIZE, TowerSizes};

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
    ends: StagedBuffer<u32>,
    /// No layer's keys and values outlive it, so all layers use the same pages.
    cache: KvPages,
    branches: Branches,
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
        let TowerSizes { widths, rows, pixels, pooled, cache: layout, query_heads } = tower.sizes;
        Ok(Self {
            backend: backend.clone(),
            patches: Patches::compile(compiler)?,
            rotation: GridRotation::compile(compiler, layout, query_heads)?,
            attention: Attention::prepare(compiler, pool, stream, layout, query_heads)?,
            batch: Batch::new(pool, stream, IMAGE_PAGE_SIZE, 1, rows.div_ceil(IMAGE_PAGE_SIZE), 0)?,
            ends: StagedBuffer::new(pool, stream, rows)?,
            cache: KvPages::allocate(pool, stream, layout)?,
            branches: Branches::new(backend, &widths, rows, false)?,
            pixels: StagedBuffer::new(pool, stream, pixels)?,
            flattened: pool.allocate(stream, pixels)?,
            pooled: pool.allocate(stream, pooled)?,
            tower,
        })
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
        let mut residual = self.embed(image, grid, sides)?;
        for layer in &tower.layers {
            residual = self.layer(residual, layer, grid)?;
        }
        self.project(&residual, grid, image.tokens(), output)
    }

    fn describe(&mut self, rows: usize) -> Result<()> {
        let (stream, pages) = (self.backend.stream(), rows.div_ceil(IMAGE_PAGE_SIZE) as u32);
        let sequence = BatchSequence { rows, length: rows, pages: &Vec::from_iter(0..pages) };
        self.batch.upload(stream, &[sequence], &[])?;
        Ok(self.batch.set_ends(stream, &vec![rows as u32; rows], &mut self.ends)?)
    }

    fn embed(
        &mut self,
        image: &Image,
        grid: PatchGrid,
        [columns, rows]: [usize; 2],
    ) -> Result<Residual<'static>> {
        let Self { backend, tower, branches, .. } = self;
        let (stream, width) = (backend.stream(), tower.spec.hidden_size);
        let mut patches = self.flattened.view(..image.pixels().len())?;
        let mut residual = branches.activations.residual(columns * rows, None)?;
        let [across, down] = &tower.positions;
        let mut operands = CutOperands {
            pixels: &self.pixels.write(stream, image.pixels())?,
            patch_size: tower.spec.patch_size,
            embeddings: [&first_rows(across, columns, width)?, &first_rows(down, rows, width)?],
            patches: &mut patches,
            positions: &mut residual.values,
        };
        self.patches.cut(stream, grid, &mut operands)?;
        branches.project((&patches, None), &tower.patch_projection, &mut residual.values)?;
        Ok(residual)
    }

    fn layer<'a>(
        &mut self,
        residual: Residual,
        layer: &'a Layer,
        grid: PatchGrid,
    ) -> Result<Residual<'a>> {
        let (stream, branches) = (self.backend.stream(), &mut self.branches);
        let Mixing::Attention(transform, settings) = &layer.mixing else {
            return Err(Error::unsupported("a tower with a state"));
        };
        let mut projections = branches.enter(&residual, &layer.attention)?;
        self.rotation.execute(stream, grid, transform, &mut projections)?;
        let mut attended = branches.attended(&layer.attention, residual.rows)?;
        let mut operands = FusedAttentionOperands {
            projections: &mut projections,
            transform: &HeadTransform::default(),
            cache: &mut self.cache,
            batch: &self.batch,
            settings,
            output: &mut attended,
        };
        self.attention.execute_fused(stream, &mut operands)?;
        let residual =
            branches.leave(residual, &layer.attention, &attended, layer.feed_forward_entrance())?;
        let Some(mlp) = &layer.mlp else { return Ok(residual) };
        let activated = branches.enter(&residual, mlp)?;
        branches.leave(residual, mlp, &activated, None)
    }

    fn project(
        &mut self,
        residual: &Residual,
        grid: PatchGrid,
        tokens: usize,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let Self { backend, tower, branches, .. } = self;
        let mut pooled = first_rows(&self.pooled, tokens, tower.spec.hidden_size)?;
        let mut operands = PoolOperands {
            input: &residual.values,
            size: tower.spec.pool_size,
            scale: tower.spec.pooled_scale,
            standardization: tower.standardization.as_ref().map(<[_; 2]>::each_ref),
            output: &mut pooled,
        };
        self.patches.pool(backend.stream(), grid, &mut operands)?;
        branches.project((&pooled, Some(&tower.final_norm)), &tower.projection, output)
    }
}

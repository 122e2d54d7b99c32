use std::sync::Arc;

use libmir_models::{Checkpoint, Image, PixelLayout, VisionSpec};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{
    Attention, AttentionSettings, Batch, BatchSequence, CutOperands, FusedAttentionOperands,
    GridRotation, HeadTransform, KvPages, LayerNormWeight, PatchGrid, PatchNumbers, Patches,
    PlainRows, PoolOperands, StagedBuffer,
};

use super::activations::{Residual, first_rows};
use super::branches::Branches;
use crate::backend::CudaBackend;
use crate::error::{Error, Result};
use crate::model::{Branch, Layer, Merging, Mixing, PlainLayer, Projection, Tower};
use crate::plan::{IMAGE_PAGE_SIZE, TowerSizes};

/// A vision tower with the memory to encode one image at a time.
///
/// A session of a model with a tower has its own. This one needs no decoder, and its rows can
/// enter any session as the content of a span.
#[derive(Debug)]
pub struct CudaImageEncoder {
    backend: CudaBackend,
    tower: Arc<Tower>,
    patches: Patches,
    rows: PlainRows,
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
}

impl CudaImageEncoder {
    /// Loads the tower alone, of a checkpoint [with vision](Checkpoint::with_vision).
    pub fn load(backend: &CudaBackend, checkpoint: &Checkpoint) -> Result<Self> {
        Self::new(backend, Tower::load(backend, checkpoint)?.into())
    }

    pub(super) fn new(backend: &CudaBackend, tower: Arc<Tower>) -> Result<Self> {
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let TowerSizes { widths, rows, pixels, numbers, cache: layout, query_heads } = tower.sizes;
        Ok(Self {
            backend: backend.clone(),
            patches: Patches::compile(compiler)?,
            rows: PlainRows::compile(compiler)?,
            rotation: GridRotation::compile(compiler, layout, query_heads)?
                .with_whole(!tower.plain.is_empty()),
            attention: Attention::prepare(compiler, pool, stream, layout, query_heads)?,
            batch: Batch::new(pool, stream, IMAGE_PAGE_SIZE, 1, rows.div_ceil(IMAGE_PAGE_SIZE), 0)?,
            ends: StagedBuffer::new(pool, stream, rows)?,
            cache: KvPages::allocate(pool, stream, layout)?,
            branches: Branches::new(backend, &widths, rows, false)?,
            pixels: StagedBuffer::new(pool, stream, pixels)?,
            flattened: pool.allocate(stream, numbers)?,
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
        let mut residual = self.embed(image, grid, rows)?;
        for layer in &tower.gated {
            residual = self.gated_layer(residual, layer, grid)?;
        }
        for layer in &tower.plain {
            residual = self.plain_layer(residual, layer, grid)?;
        }
        self.merge(&residual, grid, image.tokens(), output)
    }

    fn describe(&mut self, rows: usize) -> Result<()> {
        let (stream, pages) = (self.backend.stream(), rows.div_ceil(IMAGE_PAGE_SIZE) as u32);
        let sequence = BatchSequence { rows, length: rows, pages: &Vec::from_iter(0..pages) };
        self.batch.upload(stream, &[sequence], &[])?;
        Ok(self.batch.set_ends(stream, &vec![rows as u32; rows], &mut self.ends)?)
    }

    fn embed(&mut self, image: &Image, grid: PatchGrid, rows: usize) -> Result<Residual<'static>> {
        let Self { backend, tower, branches, .. } = self;
        let PixelLayout { frames, is_planar, means, deviations, .. } = tower.spec.pixels;
        let mut patches = self.flattened.view(..frames * image.pixels().len())?;
        let mut residual = branches.activations.residual(rows, None)?;
        let mut operands = CutOperands {
            pixels: &self.pixels.write(backend.stream(), image.pixels())?,
            numbers: PatchNumbers {
                size: tower.spec.patch_size,
                frames,
                is_planar,
                factors: deviations.map(|deviation| (255.0 * deviation).recip()),
                offsets: [0, 1, 2].map(|channel| -means[channel] / deviations[channel]),
            },
            embeddings: &tower.positions,
            patches: &mut patches,
            positions: &mut residual.values,
        };
        self.patches.cut(backend.stream(), grid, &mut operands)?;
        branches.project((&patches, None), &tower.patch_projection, &mut residual.values)?;
        Ok(residual)
    }

    fn gated_layer<'a>(
        &mut self,
        residual: Residual,
        layer: &'a Layer,
        grid: PatchGrid,
    ) -> Result<Residual<'a>> {
        let Mixing::Attention(transform, settings) = &layer.mixing else {
            return Err(Error::unsupported("a tower with this mixer"));
        };
        let heads = self.branches.enter(&residual, &layer.attention)?;
        let attended = self.attend(heads, grid, &layer.attention, (transform, settings))?;
        let branches = &mut self.branches;
        let residual =
            branches.leave(residual, &layer.attention, &attended, layer.feed_forward_entrance())?;
        let Some(mlp) = &layer.mlp else { return Ok(residual) };
        let activated = branches.enter(&residual, mlp)?;
        branches.leave(residual, mlp, &activated, None)
    }

    fn plain_layer(
        &mut self,
        residual: Residual,
        layer: &PlainLayer,
        grid: PatchGrid,
    ) -> Result<Residual<'static>> {
        let PlainLayer { attention: (first_norm, attention), heads, mlp: (second_norm, mlp), gelu } =
            layer;
        let projected = self.enter_plain(&residual, (grid, 1), first_norm, &attention.input)?;
        let attended = self.attend(projected, grid, attention, (&heads.0, &heads.1))?;
        let residual = self.branches.leave(residual, attention, &attended, None)?;
        let mut wide = self.enter_plain(&residual, (grid, 1), second_norm, &mlp.input)?;
        self.rows.gelu(self.backend.stream(), *gelu, mlp.input.output_features, &mut wide)?;
        self.branches.leave(residual, mlp, &wide, None)
    }

    /// Runs the norm of each patch, and a projection of each of these `squares` of patches.
    fn enter_plain(
        &mut self,
        residual: &Residual,
        squares: (PatchGrid, usize),
        norm: &LayerNormWeight,
        projection: &Projection,
    ) -> Result<DeviceBuffer<bf16>> {
        let activations = &self.branches.activations;
        let mut normed = activations.normed(residual.rows)?;
        let mut projected = first_rows(
            &activations.projected,
            residual.rows / squares.1.pow(2),
            projection.output_features,
        )?;
        self.rows.norm(self.backend.stream(), squares, &residual.values, norm, &mut normed)?;
        self.branches.project((&normed, None), projection, &mut projected)?;
        Ok(projected)
    }

    fn attend(
        &mut self,
        mut heads: DeviceBuffer<bf16>,
        grid: PatchGrid,
        branch: &Branch,
        (transform, settings): (&HeadTransform, &AttentionSettings),
    ) -> Result<DeviceBuffer<bf16>> {
        let stream = self.backend.stream();
        self.rotation.execute(stream, grid, transform, &mut heads)?;
        let mut attended = self.branches.attended(branch, self.batch.rows())?;
        let mut operands = FusedAttentionOperands {
            projections: &mut heads,
            transform: &HeadTransform::default(),
            cache: &mut self.cache,
            batch: &self.batch,
            settings,
            output: &mut attended,
        };
        self.attention.execute_fused(stream, &mut operands)?;
        Ok(attended)
    }

    fn merge(
        &mut self,
        residual: &Residual,
        grid: PatchGrid,
        tokens: usize,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (tower, stream) = (Arc::clone(&self.tower), self.backend.stream().clone());
        let size = tower.spec.pool_size;
        let (merged, norm) = match &tower.merging {
            &Merging::Average { scale, ref standardization, ref norm } => {
                let mut pooled = self.branches.activations.unnormed(tokens)?;
                let standardization = standardization.as_ref().map(<[_; 2]>::each_ref);
                let mut operands = PoolOperands {
                    input: &residual.values,
                    size,
                    scale,
                    standardization,
                    output: &mut pooled,
                };
                self.patches.pool(&stream, grid, &mut operands)?;
                (pooled, Some(norm))
            }
            Merging::Mlp { norm, up, gelu } => {
                let mut wide = self.enter_plain(residual, (grid, size), norm, up)?;
                self.rows.gelu(&stream, *gelu, up.output_features, &mut wide)?;
                (wide, None)
            }
        };
        self.branches.project((&merged, norm), &tower.projection, output)
    }
}

//! The products of a vision tower, and the buffers that encode one image.

use libmir_models::{
    AttentionSpec, Checkpoint, Merger, PlainLayerSpec, PositionTables, VisionSpec,
};
use mircuda::bf16;
use mircuda_ops::{Epilogue, KvLayout};

use super::layers::{BranchPlan, LayerPlan};
use super::role::Role;
use super::sizes::{Widths, total};
use super::weights::{ProjectionPlan, WeightPlan, bytes};
use crate::error::{Error, Result};

pub(crate) const IMAGE_PAGE_SIZE: usize = 128;

pub(crate) struct TowerPlan<'a> {
    pub spec: &'a VisionSpec,
    /// Adds to the position embeddings.
    pub patch_projection: ProjectionPlan<'a>,
    /// One of these lists is empty.
    pub gated: Vec<LayerPlan<'a>>,
    pub plain: Vec<PlainLayerPlan<'a>>,
    /// The merger's last projection, and any before it.
    pub projection: ProjectionPlan<'a>,
    pub widening: Option<ProjectionPlan<'a>>,
}

pub(crate) struct PlainLayerPlan<'a> {
    pub spec: &'a PlainLayerSpec,
    pub attention: BranchPlan<'a>,
    pub mlp: BranchPlan<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TowerSizes {
    pub widths: Widths,
    /// The most patches, bytes of pixels, and numbers that are made of those.
    pub rows: usize,
    pub pixels: usize,
    pub numbers: usize,
    pub cache: KvLayout,
    pub query_heads: usize,
}

impl<'a> TowerPlan<'a> {
    pub fn new(checkpoint: &'a Checkpoint, spec: &'a VisionSpec) -> Result<Self> {
        let (gated, plain) = spec.layers.both();
        let project = |spec| ProjectionPlan::single(checkpoint, spec, Epilogue::new());
        let (widening, projection) = match &spec.merger {
            Merger::Average(average) => (None, &average.projection),
            Merger::Mlp(mlp) => (Some(project(&mlp.up)?), &mlp.down),
        };
        let adding = Epilogue::new().with_residual();
        let plain = plain.iter().map(|spec @ PlainLayerSpec { attention: it, mlp, .. }| {
            let attention =
                BranchPlan::new(checkpoint, &[&it.query, &it.key, &it.value], &it.output, adding)?;
            Ok(PlainLayerPlan {
                spec,
                attention,
                mlp: BranchPlan::new(checkpoint, &[&mlp.up], &mlp.down, adding)?,
            })
        });
        Ok(Self {
            spec,
            patch_projection: ProjectionPlan::single(checkpoint, &spec.patch_projection, adding)?,
            gated: gated
                .iter()
                .map(|it| LayerPlan::new(checkpoint, it, Role::Model))
                .collect::<Result<_>>()?,
            plain: plain.collect::<Result<_>>()?,
            projection: project(projection)?,
            widening,
        })
    }

    /// The rows of each table of positions that an image can reach.
    pub fn position_rows(&self) -> usize {
        match &self.spec.positions {
            PositionTables::Axes(_) => self.spec.max_tokens * self.spec.pool_size,
            PositionTables::Square(table) => table.rows,
        }
    }

    pub fn bytes(&self) -> usize {
        let positions =
            self.spec.positions.tables().len() * self.position_rows() * self.spec.hidden_size;
        bytes(self.weights(), self.spec.vectors()) + positions * size_of::<bf16>()
    }

    pub fn weights(&self) -> impl Iterator<Item = &WeightPlan<'a>> {
        self.branches()
            .flat_map(BranchPlan::weights)
            .chain(self.ends().flat_map(ProjectionPlan::weights))
    }

    fn ends(&self) -> impl Iterator<Item = &ProjectionPlan<'a>> {
        [&self.patch_projection, &self.projection].into_iter().chain(&self.widening)
    }

    fn branches(&self) -> impl Iterator<Item = &BranchPlan<'a>> + Clone {
        let plain = self.plain.iter().flat_map(|layer| [&layer.attention, &layer.mlp]);
        self.gated.iter().flat_map(LayerPlan::branches).chain(plain)
    }

    pub fn sizes(&self) -> Result<TowerSizes> {
        let spec = self.spec;
        let first =
            spec.attention().next().ok_or_else(|| Error::unsupported("a tower without attention"));
        let &AttentionSpec { query_heads, kv_heads, head_size, .. } = first?;
        let block = spec.pool_size.pow(2);
        let rows = spec.max_tokens * block;
        let mut widths = Widths::of_branches(self.branches(), spec.hidden_size);
        widths.attended = widths.attended.max(query_heads * head_size);
        widths.projected = widths.projected.max(self.projection.input_features.div_ceil(block));
        widths.prepared =
            self.ends().map(ProjectionPlan::scratch_features).fold(widths.prepared, usize::max);
        Ok(TowerSizes {
            widths,
            rows,
            pixels: rows * spec.patch_size.pow(2) * 3,
            numbers: rows * self.patch_projection.input_features,
            cache: KvLayout::new(
                IMAGE_PAGE_SIZE,
                rows.div_ceil(IMAGE_PAGE_SIZE),
                kv_heads,
                head_size,
                head_size,
            )?,
            query_heads,
        })
    }
}

impl TowerSizes {
    pub fn bytes(&self) -> Result<usize> {
        Ok(total([
            self.widths.bytes(self.rows)?,
            self.cache.page_bytes() * self.rows.div_ceil(IMAGE_PAGE_SIZE),
            self.pixels,
            self.numbers * size_of::<bf16>(),
        ]))
    }
}

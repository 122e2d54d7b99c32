//! The vision tower.

use libmir_models::{AttentionSpec, Image, VisionSpec};
use rayon::prelude::*;

use crate::{Error, ReferenceModel, Result, attention::attend_row, math, model::Heads};

/// A patch's column and row.
type Cell = [usize; 2];

impl ReferenceModel {
    /// A row of the decoder's hidden size for each of the image's tokens. The model must have been
    /// loaded from a checkpoint [with vision](libmir_models::Checkpoint::with_vision).
    pub fn encode_image(&self, image: &Image) -> Result<Vec<f32>> {
        let spec = self.tower_for(image)?;
        let [columns, rows] = [image.width(), image.height()].map(|side| side / spec.patch_size);
        let cells: Vec<_> = (0..columns * rows).map(|at| [at % columns, at / columns]).collect();
        let mut residual = self.embed_patches(spec, image, &cells)?;
        for (layer, attention) in spec.layers.iter().zip(spec.attention()) {
            let mix = |input: &[f32]| Ok(attend(attention, self.heads(attention, input)?, &cells));
            self.layer(layer, &mut residual, mix)?;
        }
        let mut pooled = pool(spec, &residual, &cells, columns);
        if let Some(standardization) = &spec.standardization {
            let bias = self.checkpoint.vector(&standardization.bias)?;
            let scale = self.checkpoint.vector(&standardization.scale)?;
            for (value, (bias, scale)) in pooled.iter_mut().zip(bias.iter().zip(&scale).cycle()) {
                *value = (*value - bias) * scale;
            }
        }
        math::rms_norm(&mut pooled, &vec![1.0; spec.hidden_size], spec.epsilon);
        self.project(&pooled, &spec.projection)
    }

    /// The tower, if there is one that can encode `image`.
    pub(crate) fn tower_for(&self, image: &Image) -> Result<&VisionSpec> {
        let spec = self.checkpoint.vision().ok_or(Error::TowerNotLoaded)?;
        image.check(spec)?;
        Ok(spec)
    }

    fn embed_patches(&self, spec: &VisionSpec, image: &Image, cells: &[Cell]) -> Result<Vec<f32>> {
        let (size, width) = (spec.patch_size, spec.hidden_size);
        let bytes = cells.iter().flat_map(|&[column, row]| {
            (row * size..(row + 1) * size).flat_map(move |y| {
                &image.pixels()[3 * (y * image.width() + column * size)..][..3 * size]
            })
        });
        let patches: Vec<_> = bytes.map(|&byte| f32::from(byte) / 127.5 - 1.0).collect();
        let mut embedded = self.project(&patches, &spec.patch_projection)?;
        let mut position = vec![0.0; width];
        for (axis, table) in spec.positions.iter().enumerate() {
            let table = self.checkpoint.matrix(table)?;
            for (row, cell) in embedded.chunks_mut(width).zip(cells) {
                table.read_f32(cell[axis]..cell[axis] + 1, 0..width, &mut position)?;
                math::add(row, &position);
            }
        }
        Ok(embedded)
    }
}

/// Every patch sees every other.
fn attend(spec: &AttentionSpec, mut heads: Heads, cells: &[Cell]) -> Vec<f32> {
    // Each half of a head turns as a head of its own would, by the column and by the row in turn.
    for (values, count) in
        [(&mut heads.queries, spec.query_heads), (&mut heads.keys, spec.kv_heads)]
    {
        let positions: Vec<_> = cells.iter().flat_map(|cell| cell.repeat(count)).collect();
        math::rotate(values, &positions, spec.head_size / 2, &spec.rope);
    }
    let width = spec.kv_heads * spec.head_size;
    let seen: Vec<_> = heads.keys.chunks(width).zip(heads.values.chunks(width)).collect();
    let queries = heads.queries.par_chunks(spec.query_heads * spec.head_size);
    queries.flat_map_iter(|queries| attend_row(spec, queries, &seen, None)).collect()
}

/// The scaled average of each block of patches.
fn pool(spec: &VisionSpec, patches: &[f32], cells: &[Cell], columns: usize) -> Vec<f32> {
    let (size, width) = (spec.pool_size, spec.hidden_size);
    let mut pooled = vec![0.0; patches.len() / (size * size)];
    for (patch, [column, row]) in patches.chunks(width).zip(cells) {
        let block = row / size * (columns / size) + column / size;
        math::add(&mut pooled[block * width..][..width], patch);
    }
    math::scale(&mut pooled, spec.pooled_scale / (size * size) as f32);
    pooled
}

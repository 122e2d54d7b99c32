//! The vision tower.

use libmir_models::{
    AttentionSpec, AverageSpec, Image, LayerNormSpec, Merger, PlainMlpSpec, VisionSpec,
};
use rayon::prelude::*;

use crate::{
    Error, ReferenceModel, Result, attention::attend_row, math, model::Heads, patches::Cell,
};

impl ReferenceModel {
    /// A row of the decoder's hidden size for each of the image's tokens. The model must have been
    /// loaded from a checkpoint [with vision](libmir_models::Checkpoint::with_vision).
    pub fn encode_image(&self, image: &Image) -> Result<Vec<f32>> {
        let spec = self.tower_for(image)?;
        let sides @ [columns, rows] =
            [image.width(), image.height()].map(|side| side / spec.patch_size);
        let cells: Vec<_> = (0..columns * rows).map(|at| [at % columns, at / columns]).collect();
        let mut residual = self.embed_patches(spec, image, &cells, sides)?;
        let (gated, plain) = spec.layers.both();
        for (layer, attention) in gated.iter().zip(spec.attention()) {
            let mix = |input: &[f32]| self.attend_to_patches(attention, input, &cells, turn_halves);
            self.layer(layer, &mut residual, &[], mix)?;
        }
        for layer in plain {
            let input = self.layer_norm(&residual, &layer.attention_norm)?;
            let attended = self.attend_to_patches(&layer.attention, &input, &cells, turn_whole)?;
            math::add(&mut residual, &self.project(&attended, &layer.attention.output)?);
            let branch = self.plain_mlp(&layer.mlp, &residual)?;
            math::add(&mut residual, &branch);
        }
        let blocks = in_blocks(spec, &residual, sides);
        match &spec.merger {
            Merger::Average(average) => self.average(spec, average, &blocks),
            Merger::Mlp(mlp) => self.plain_mlp(mlp, &blocks),
        }
    }

    /// The tower, if there is one that can encode `image`.
    pub(crate) fn tower_for(&self, image: &Image) -> Result<&VisionSpec> {
        let spec = self.checkpoint.vision().ok_or(Error::TowerNotLoaded)?;
        image.check(spec)?;
        Ok(spec)
    }

    /// Every patch sees every other.
    fn attend_to_patches(
        &self,
        spec: &AttentionSpec,
        input: &[f32],
        cells: &[Cell],
        turn: fn(&AttentionSpec, &mut [f32], [Vec<f32>; 2]),
    ) -> Result<Vec<f32>> {
        let Heads { mut queries, mut keys, values } = self.heads(spec, input)?;
        let (frequencies, width) = (spec.rope.frequencies(), spec.kv_heads * spec.head_size);
        let query_width = spec.query_heads * spec.head_size;
        let rows =
            queries.chunks_mut(query_width).zip(cells).chain(keys.chunks_mut(width).zip(cells));
        for (heads, cell) in rows {
            turn(
                spec,
                heads,
                cell.map(|place| frequencies.iter().map(|it| place as f32 * it).collect()),
            );
        }
        let seen: Vec<_> = keys.chunks(width).zip(values.chunks(width)).collect();
        let queries = queries.par_chunks(query_width);
        Ok(queries.flat_map_iter(|queries| attend_row(spec, queries, &seen, None)).collect())
    }

    fn layer_norm(&self, values: &[f32], spec: &LayerNormSpec) -> Result<Vec<f32>> {
        let (mut values, vector) = (values.to_vec(), |spec| self.checkpoint.vector(spec));
        math::layer_norm(&mut values, &vector(&spec.weight)?, &vector(&spec.bias)?, spec.epsilon);
        Ok(values)
    }

    fn plain_mlp(&self, spec: &PlainMlpSpec, input: &[f32]) -> Result<Vec<f32>> {
        let mut wide = self.project(&self.layer_norm(input, &spec.norm)?, &spec.up)?;
        wide.iter_mut().for_each(|value| *value = math::gelu(*value, spec.gelu));
        self.project(&wide, &spec.down)
    }

    fn average(&self, tower: &VisionSpec, spec: &AverageSpec, blocks: &[f32]) -> Result<Vec<f32>> {
        let (count, width) = (tower.pool_size.pow(2), tower.hidden_size);
        let mut pooled = vec![0.0; blocks.len() / count];
        for (index, patch) in blocks.chunks(width).enumerate() {
            math::add(&mut pooled[index / count * width..][..width], patch);
        }
        math::scale(&mut pooled, spec.scale / count as f32);
        if let Some(standardization) = &spec.standardization {
            let bias = self.checkpoint.vector(&standardization.bias)?;
            let scale = self.checkpoint.vector(&standardization.scale)?;
            for (value, (bias, scale)) in pooled.iter_mut().zip(bias.iter().zip(&scale).cycle()) {
                *value = (*value - bias) * scale;
            }
        }
        math::rms_norm(&mut pooled, &vec![1.0; width], spec.epsilon);
        self.project(&pooled, &spec.projection)
    }
}

/// Each half of a head turns as a head of its own would, by the column and by the row in turn.
fn turn_halves(spec: &AttentionSpec, heads: &mut [f32], angles: [Vec<f32>; 2]) {
    for (half, angles) in heads.chunks_mut(spec.head_size / 2).zip(angles.iter().cycle()) {
        math::turn(half, spec.head_size / 2, angles, &spec.rope);
    }
}

fn turn_whole(spec: &AttentionSpec, heads: &mut [f32], [by_column, by_row]: [Vec<f32>; 2]) {
    math::turn(heads, spec.head_size, &[by_row, by_column].concat(), &spec.rope);
}

/// Puts the patches of each block together.
fn in_blocks(spec: &VisionSpec, patches: &[f32], [columns, rows]: Cell) -> Vec<f32> {
    let (size, width) = (spec.pool_size, spec.hidden_size);
    let mut order: Vec<_> = (0..columns * rows).collect();
    order.sort_by_key(|patch| (patch / columns / size, patch % columns / size));
    order.into_iter().flat_map(|patch| &patches[patch * width..][..width]).copied().collect()
}

//! Builds the `VisionSpec` of a tower of plain layers.

use super::attention::MAX_HEADS;
use super::vision::{MAX_IMAGE_TOKENS, MAX_PATCH_SIZE, MAX_POOL_SIZE, MAX_POSITIONS, Vision};
use super::{MAX_HIDDEN_SIZE, MAX_LAYERS, stored_or_first};
use crate::{
    AttentionSpec, Gelu, ImageTokens, LayerNormSpec, MatrixSpec, Merger, PixelLayout,
    PlainLayerSpec, PlainMlpSpec, PositionTables, ProjectionSpec, Result, RopeScaling, RopeSpec,
    TowerLayers, VectorSpec, VisionSpec,
    config::{Config, parse},
    family::{PlainTower, select::refuse_unless_fixed},
};

const EPSILON: f32 = 1e-6;
const USUAL_THETA: f32 = 1e4;
const MAX_FRAMES: usize = 4;
const TOKENS: [&str; 3] = ["vision_start_token_id", "image_token_id", "vision_end_token_id"];

impl Vision<'_> {
    pub(super) fn plain(&self, tower: &PlainTower) -> Result<VisionSpec> {
        let [config, processor] =
            [&self.config, &self.processor].map(|it| it.clone().with_defaults((tower.defaults)()));
        refuse_unless_fixed(&config, &[("in_channels", "3")])?;
        let hidden_size = config.required_size("hidden_size", MAX_HIDDEN_SIZE)?;
        let patch_size = config.required_size("patch_size", MAX_PATCH_SIZE)?;
        let pool_size = config.required_size("spatial_merge_size", MAX_POOL_SIZE)?;
        let frames = config.required_size("temporal_patch_size", MAX_FRAMES)?;
        let block_pixels = (patch_size * pool_size).pow(2);
        let kept_pixels = kept_pixels(&processor, block_pixels)?;

        let module = stored_or_first(tower.modules, |module| {
            self.files.has(&format!("{module}.{}.weight", tower.patch_projection))
        });
        let patch_shape = [hidden_size, 3 * frames * patch_size * patch_size];
        let patch_projection = linear(module, tower.patch_projection, patch_shape);
        // MLX moves the channels of a convolution to its last axis.
        let stored = self.files.tensors.get(&patch_projection.weight.name);
        let is_planar = stored.is_none_or(|tensor| tensor.shape.last() == Some(&patch_size));
        let (merged, output) = (hidden_size * pool_size * pool_size, self.decoder.hidden_size);
        let positions = [position_count(&config)?, hidden_size];
        let table = MatrixSpec::new(format!("{module}.{}.weight", tower.positions), positions);
        Ok(VisionSpec {
            patch_size,
            pool_size,
            max_tokens: kept_pixels[1] / block_pixels,
            kept_pixels: Some(kept_pixels),
            hidden_size,
            pixels: pixel_layout(&processor, frames, is_planar)?,
            patch_projection,
            positions: PositionTables::Square(table),
            layers: self.plain_layers(tower, &config, module, hidden_size)?,
            merger: Merger::Mlp(mlp(
                module,
                tower.merger,
                [hidden_size, merged, merged, output],
                Gelu::Exact,
            )),
            tokens: ImageTokens {
                are_in_template: true,
                ..self.tokens((tower.defaults)(), TOKENS)?
            },
            is_two_way: false,
            is_grid: true,
        })
    }

    fn plain_layers(
        &self,
        tower: &PlainTower,
        config: &Config,
        module: &str,
        hidden: usize,
    ) -> Result<TowerLayers> {
        let heads = config.required_size("num_heads", MAX_HEADS)?;
        if !hidden.is_multiple_of(4 * heads) {
            return Err(config.invalid("hidden_size", format!("{heads} heads of a multiple of 4")));
        }
        let gelu = match config.text("hidden_act")? {
            Some("gelu") => Gelu::Exact,
            Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Gelu::Tanh,
            _ => {
                return Err(
                    config.unsupported("hidden_act", "activations: gelu, gelu_pytorch_tanh")
                );
            }
        };
        let width = config.required_size("intermediate_size", MAX_HIDDEN_SIZE)?;
        let theta = self.rope_base()?.positive("rope_theta")?.unwrap_or(USUAL_THETA);
        let rope = RopeSpec::new(hidden / heads / 2, theta, RopeScaling::None);
        let layer = |index| {
            let (layer, [first, input, output]) =
                (format!("{module}.{}.{index}", tower.layers), tower.attention);
            let [query, key, value] =
                linear(&layer, input, [3 * hidden, hidden]).split([hidden; 3]);
            let projections = [query, key, value, linear(&layer, output, [hidden; 2])];
            PlainLayerSpec {
                attention_norm: norm(&layer, first, hidden),
                attention: AttentionSpec::new(projections, hidden / heads, rope),
                mlp: mlp(&layer, tower.mlp, [hidden, hidden, width, hidden], gelu),
            }
        };
        Ok(TowerLayers::Plain((0..config.required_size("depth", MAX_LAYERS)?).map(layer).collect()))
    }
}

fn linear(parent: &str, module: &str, shape: [usize; 2]) -> ProjectionSpec {
    ProjectionSpec::new(format!("{parent}.{module}.weight"), shape, true)
}

fn norm(parent: &str, module: &str, size: usize) -> LayerNormSpec {
    let vector = |part| VectorSpec::new(format!("{parent}.{module}.{part}"), size);
    LayerNormSpec { weight: vector("weight"), bias: vector("bias"), epsilon: EPSILON }
}

fn mlp(
    parent: &str,
    [first, up, down]: [&str; 3],
    [normed, input, width, output]: [usize; 4],
    gelu: Gelu,
) -> PlainMlpSpec {
    PlainMlpSpec {
        norm: norm(parent, first, normed),
        up: linear(parent, up, [width, input]),
        gelu,
        down: linear(parent, down, [output, width]),
    }
}

fn position_count(config: &Config) -> Result<usize> {
    const KEY: &str = "num_position_embeddings";
    let count = Some(config.required_size(KEY, MAX_POSITIONS)?);
    count
        .filter(|count| count.isqrt().pow(2) == *count)
        .ok_or_else(|| config.invalid(KEY, "a square"))
}

/// The older spellings win, as in transformers.
fn kept_pixels(processor: &Config, block_pixels: usize) -> Result<[usize; 2]> {
    let size = processor.section("size")?.unwrap_or_default();
    let read = |older, newer, [least, most]: [usize; 2]| {
        let (settings, key) =
            if processor.get(older).is_some() { (processor, older) } else { (&size, newer) };
        settings.whole(key, least, most)?.ok_or_else(|| settings.invalid(key, "a number of pixels"))
    };
    let most = read("max_pixels", "longest_edge", [block_pixels, MAX_IMAGE_TOKENS * block_pixels])?;
    Ok([read("min_pixels", "shortest_edge", [1, most])?, most])
}

fn pixel_layout(processor: &Config, frames: usize, is_planar: bool) -> Result<PixelLayout> {
    refuse_unless_fixed(processor, &[("do_normalize", "true")])?;
    let channels = |key, least: f32| {
        let read = |value| parse::<[f32; 3]>(value).filter(|all| all.iter().all(|&it| it >= least));
        let values = processor.typed(key, "a positive number for each of three channels", read)?;
        values.ok_or_else(|| processor.invalid(key, "three numbers"))
    };
    let (means, deviations) =
        (channels("image_mean", 0.0)?, channels("image_std", f32::MIN_POSITIVE)?);
    Ok(PixelLayout { frames, is_planar, means, deviations })
}

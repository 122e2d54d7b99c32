//! Builds the `VisionSpec` of a tower whose layers are like a decoder's.

use serde_json::json;

use super::vision::{MAX_IMAGE_TOKENS, MAX_PATCH_SIZE, MAX_POOL_SIZE, MAX_POSITIONS, Vision};
use super::{Layer, MAX_HIDDEN_SIZE, MAX_LAYERS};
use crate::{
    AverageSpec, FeedForwardSpec, LayerSpec, MatrixSpec, Merger, Mixer, PixelLayout,
    PositionTables, ProjectionSpec, Result, StandardizationSpec, TowerLayers, VectorSpec,
    VisionSpec,
    config::Config,
    family::select::{refuse_unless_fixed, refuse_unless_off},
    family::{Architecture, GatedTower},
};

impl Vision<'_> {
    pub(super) fn gated(&self, tower: &'static GatedTower) -> Result<VisionSpec> {
        let (model, defaults) = (self.architecture(tower)?, tower.family.defaults);
        let config = &model.config;
        let hidden_size = config.required_size("hidden_size", MAX_HIDDEN_SIZE)?;
        let patch_size = config.required_size("patch_size", MAX_PATCH_SIZE)?;
        let pool_size = config.required_size("pooling_kernel_size", MAX_POOL_SIZE)?;
        let processor = self.processor.clone().with_defaults(defaults());
        refuse_unless_fixed(&processor, &[("do_normalize", "false")])?;
        let max_tokens = processor.required_size("max_soft_tokens", MAX_IMAGE_TOKENS)?;
        let positions = position_count(config, max_tokens * pool_size)?;

        // MLX leaves the outermost module out.
        let outer = if self.files.has(tower.projection) { "" } else { "model." };
        let name = |relative: &str| format!("{outer}{}.{relative}", tower.module);
        let projection = |name, shape| ProjectionSpec::new(name, shape, false);
        let table = |axis| {
            MatrixSpec::new(format!("{}[{axis}]", name(tower.positions)), [positions, hidden_size])
        };
        let [bias, scale] =
            tower.standardization.map(|part| VectorSpec::new(name(part), hidden_size));
        let patch_shape = [hidden_size, 3 * patch_size * patch_size];
        let average = AverageSpec {
            scale: (hidden_size as f32).sqrt(),
            standardization: (config.flag("standardize")? == Some(true))
                .then_some(StandardizationSpec { bias, scale }),
            epsilon: model.epsilon()?,
            projection: projection(
                [outer, tower.projection].concat(),
                [self.decoder.hidden_size, hidden_size],
            ),
        };
        Ok(VisionSpec {
            patch_size,
            pool_size,
            max_tokens,
            kept_pixels: None,
            hidden_size,
            pixels: PixelLayout {
                frames: 1,
                is_planar: false,
                means: [0.5; 3],
                deviations: [0.5; 3],
            },
            patch_projection: projection(name(tower.patch_projection), patch_shape),
            positions: PositionTables::Axes([0, 1].map(table)),
            layers: TowerLayers::Gated(model.tower_layers(
                tower,
                &name(tower.layers),
                hidden_size,
            )?),
            merger: Merger::Average(average),
            tokens: self.tokens(defaults(), ["boi_token_id", "image_token_id", "eoi_token_id"])?,
            is_two_way: self.text.get("use_bidirectional_attention") == Some(&json!("vision")),
            is_grid: false,
        })
    }

    fn architecture(&self, tower: &'static GatedTower) -> Result<Architecture> {
        let family = &tower.family;
        let config = self.config.clone().with_defaults((family.defaults)());
        refuse_unless_fixed(&config, &[("model_type", family.model_type)])?;
        refuse_unless_off(&config, family.refused)?;
        let config = config.with("rope_parameters", self.rope_base()?.into());
        Ok(Architecture {
            family,
            config,
            multimodal: false,
            tied: false,
            norm_offset: family.norms.offset,
        })
    }
}

impl Architecture {
    fn tower_layers(
        &self,
        tower: &GatedTower,
        prefix: &str,
        hidden_size: usize,
    ) -> Result<Vec<LayerSpec>> {
        let prefix = &format!("{prefix}.");
        let layer = |index| {
            let is_stored = &|_: &str| false;
            let mut spec = Layer {
                model: self,
                is_stored,
                prefix,
                index,
                stored_index: None,
                window: None,
                hidden_size,
            }
            .spec()?;
            let Mixer::Attention(attention) = &mut spec.mixer else {
                return Err(self.config.unsupported("layer_types", "a tower has only attention"));
            };
            if !attention.head_size.is_multiple_of(4) {
                return Err(self.config.invalid("head_dim", "a multiple of 4"));
            }
            attention.rope.rotary_size = attention.head_size / 2;
            let mut projections = vec![
                &mut attention.query,
                &mut attention.key,
                &mut attention.value,
                &mut attention.output,
            ];
            if let FeedForwardSpec::Dense(mlp) = &mut spec.feed_forward {
                projections.extend([&mut mlp.gate, &mut mlp.up, &mut mlp.down]);
            }
            for ProjectionSpec { weight, .. } in projections {
                weight.name = weight.name.replace(".weight", tower.weight_suffix);
            }
            Ok(spec)
        };
        (0..self.config.required_size("num_hidden_layers", MAX_LAYERS)?).map(layer).collect()
    }
}

fn position_count(config: &Config, longest_side: usize) -> Result<usize> {
    const KEY: &str = "position_embedding_size";
    let count = config.whole(KEY, longest_side, MAX_POSITIONS)?;
    count.ok_or_else(|| config.invalid(KEY, "a positive whole number"))
}

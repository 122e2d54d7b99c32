//! Builds a `VisionSpec` from a family's tower and a model's settings.

use std::path::Path;

use serde_json::json;

use super::{Layer, MAX_HIDDEN_SIZE, MAX_LAYERS};
use crate::{
    DecoderSpec, Error, FeedForwardSpec, ImageTokens, LayerSpec, MatrixSpec, Mixer, ProjectionSpec,
    Result, StandardizationSpec, VectorSpec, VisionSpec,
    config::Config,
    family::{Architecture, Tower, select::refuse_unless_off},
};

/// The image processor's settings: a section of the first file, or else all of the second.
pub(crate) const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];

const MAX_PATCH_SIZE: usize = 32;
const MAX_POOL_SIZE: usize = 4;
const MAX_IMAGE_TOKENS: usize = 1 << 12;
const MAX_POSITIONS: usize = 1 << 20;

impl Architecture {
    /// Describes the tower that `root`, the whole of the folder's `config.json`, puts before `decoder`.
    pub(crate) fn vision(
        &self,
        folder: &Path,
        root: &Config,
        decoder: &DecoderSpec,
        is_stored: impl Fn(&str) -> bool,
    ) -> Result<VisionSpec> {
        let (Some(tower), Some(config)) = (self.family.tower, root.section("vision_config")?)
        else {
            return Err(Error::NoVision { family: decoder.family.clone() });
        };
        let defaults = tower.family.defaults;
        let model = Self::of_tower(tower, config.with_defaults(defaults()))?;
        let config = &model.config;
        let hidden_size = config.required_size("hidden_size", MAX_HIDDEN_SIZE)?;
        let patch_size = config.required_size("patch_size", MAX_PATCH_SIZE)?;
        let pool_size = config.required_size("pooling_kernel_size", MAX_POOL_SIZE)?;
        let max_tokens = token_budget(&processor(folder)?.with_defaults(defaults()))?;
        let positions = position_count(config, max_tokens * pool_size)?;

        // MLX leaves the outermost module out.
        let outer = if is_stored(tower.projection) { "" } else { "model." };
        let name = |relative: &str| format!("{outer}{}.{relative}", tower.module);
        let projection = |name, shape| ProjectionSpec::new(name, shape, false);
        let table = |axis| format!("{}[{axis}]", name(tower.positions));
        let [bias, scale] =
            tower.standardization.map(|part| VectorSpec::new(name(part), hidden_size));
        let patch_shape = [hidden_size, 3 * patch_size * patch_size];
        Ok(VisionSpec {
            patch_size,
            pool_size,
            max_tokens,
            hidden_size,
            patch_projection: projection(name(tower.patch_projection), patch_shape),
            positions: [0, 1].map(|axis| MatrixSpec::new(table(axis), [positions, hidden_size])),
            layers: model.tower_layers(tower, &name(tower.layers), hidden_size)?,
            pooled_scale: (hidden_size as f32).sqrt(),
            standardization: (config.flag("standardize")? == Some(true))
                .then_some(StandardizationSpec { bias, scale }),
            epsilon: model.epsilon()?,
            projection: projection(
                [outer, tower.projection].concat(),
                [decoder.hidden_size, hidden_size],
            ),
            tokens: image_tokens(&root.clone().with_defaults(defaults()), decoder.vocabulary)?,
            is_two_way: self.config.get("use_bidirectional_attention") == Some(&json!("vision")),
        })
    }

    fn of_tower(tower: &'static Tower, config: Config) -> Result<Self> {
        let family = &tower.family;
        if config.text("model_type")?.is_some_and(|name| name != family.model_type) {
            return Err(config.unsupported("model_type", format!("only {}", family.model_type)));
        }
        refuse_unless_off(&config, family.refused)?;
        // A tower's rotation is always axial, under either name, so only its base counts.
        let rope = config.section("rope_parameters")?.unwrap_or_default();
        if !matches!(rope.text("rope_type")?, None | Some("default" | "axial")) {
            return Err(rope.unsupported("rope_type", "a tower's RoPE types: default, axial"));
        }
        let config = config.with("rope_parameters", rope.only(&["rope_theta"]).into());
        Ok(Self {
            family,
            config,
            multimodal: false,
            tied: false,
            norm_offset: family.norms.offset,
        })
    }

    fn tower_layers(
        &self,
        tower: &Tower,
        prefix: &str,
        hidden_size: usize,
    ) -> Result<Vec<LayerSpec>> {
        let layer = |index| {
            let is_stored = &|_: &str| false;
            let mut spec =
                Layer { model: self, is_stored, prefix, index, window: None, hidden_size }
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

fn processor(folder: &Path) -> Result<Config> {
    let read = |file| folder.join(file).exists().then(|| Config::read_file(folder, file));
    let [whole, alone] = PROCESSOR_FILES;
    match read(whole).transpose()?.unwrap_or_default().section("image_processor")? {
        Some(section) => Ok(section),
        None => Ok(read(alone).transpose()?.unwrap_or_default()),
    }
}

/// The most tokens of an image. Settings that would treat its pixels in another way are refused.
fn token_budget(processor: &Config) -> Result<usize> {
    let usual = [
        ("do_resize", json!(true)),
        ("do_rescale", json!(true)),
        ("do_normalize", json!(false)),
        ("resample", json!(3)),
    ];
    for (key, value) in usual {
        if processor.get(key).is_some_and(|stated| *stated != value) {
            return Err(processor.unsupported(key, format!("only {value}")));
        }
    }
    processor.required_size("max_soft_tokens", MAX_IMAGE_TOKENS)
}

fn position_count(config: &Config, longest_side: usize) -> Result<usize> {
    const KEY: &str = "position_embedding_size";
    let count = config.whole(KEY, longest_side, MAX_POSITIONS)?;
    count.ok_or_else(|| config.invalid(KEY, "a positive whole number"))
}

fn image_tokens(root: &Config, vocabulary: usize) -> Result<ImageTokens> {
    let token = |key| match root.whole(key, 0, vocabulary - 1)? {
        Some(id) => Ok(id as u32),
        None => Err(root.invalid(key, "a token id")),
    };
    Ok(ImageTokens {
        begin: token("boi_token_id")?,
        placeholder: token("image_token_id")?,
        end: token("eoi_token_id")?,
    })
}

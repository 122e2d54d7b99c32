//! Finds a model's tower, and reads the settings that all towers have.

use crate::{
    DecoderSpec, Error, ImageTokens, ModelFiles, Result, VisionSpec,
    config::Config,
    family::{Architecture, Blueprint, Tower, select::refuse_unless_fixed},
};

/// The image processor's settings: a section of the first file, or else all of the second.
pub(crate) const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];

pub(super) const MAX_PATCH_SIZE: usize = 32;
pub(super) const MAX_POOL_SIZE: usize = 4;
pub(super) const MAX_IMAGE_TOKENS: usize = 1 << 14;
pub(super) const MAX_POSITIONS: usize = 1 << 20;

/// What a tower is described from.
pub(super) struct Vision<'a> {
    pub(super) files: &'a ModelFiles,
    pub(super) decoder: &'a DecoderSpec,
    /// The decoder's settings, the tower's, and the image processor's.
    pub(super) text: Config,
    pub(super) config: Config,
    pub(super) processor: Config,
}

/// Describes the tower that the files put before `decoder`.
pub(crate) fn tower(files: &ModelFiles, decoder: &DecoderSpec) -> Result<VisionSpec> {
    let (model, config) =
        (Architecture::select(files.config().clone()), files.config().section("vision_config")?);
    let (
        Ok(Architecture { family: &Blueprint { tower: Some(tower), .. }, config: text, .. }),
        Some(config),
    ) = (model, config)
    else {
        return Err(Error::NoVision { family: decoder.family.clone() });
    };
    let [whole, alone] = PROCESSOR_FILES;
    let processor = match files.side_file(whole)?.unwrap_or_default().section("image_processor")? {
        Some(section) => section,
        None => files.side_file(alone)?.unwrap_or_default(),
    };
    refuse_unless_fixed(
        &processor,
        &[("do_resize", "true"), ("do_rescale", "true"), ("resample", "3")],
    )?;
    let vision = Vision { files, decoder, text, config, processor };
    match tower {
        Tower::Gated(tower) => vision.gated(tower),
        Tower::Plain(tower) => vision.plain(tower),
    }
}

impl Vision<'_> {
    /// `keys` are the settings of the first token, the placeholder and the last.
    pub(super) fn tokens(
        &self,
        defaults: serde_json::Value,
        keys: [&str; 3],
    ) -> Result<ImageTokens> {
        let root = self.files.config().clone().with_defaults(defaults);
        let [begin, placeholder, end] = keys.map(|key| {
            let id = root.whole(key, 0, self.decoder.vocabulary - 1)?;
            id.map(|id| id as u32).ok_or_else(|| root.invalid(key, "a token id"))
        });
        Ok(ImageTokens {
            begin: begin?,
            placeholder: placeholder?,
            end: end?,
            are_in_template: false,
        })
    }

    /// A tower's rotation is always axial, under either name, so only its base counts.
    pub(super) fn rope_base(&self) -> Result<Config> {
        let rope = self.config.section("rope_parameters")?.unwrap_or_default();
        if !matches!(rope.text("rope_type")?, None | Some("default" | "axial")) {
            return Err(rope.unsupported("rope_type", "a tower's RoPE types: default, axial"));
        }
        Ok(rope.only(&["rope_theta"]))
    }
}

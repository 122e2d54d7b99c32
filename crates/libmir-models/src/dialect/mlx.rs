//! MLX: `weight` in words, `scales` and, in the affine mode, `biases`.

use serde_json::{Value, json};

use super::{Dialect, Module, affine};
use crate::{
    AffineOffset, Encoding, Result,
    config::{Config, parse},
    numbers::{FP4_MAX, FP8_MAX},
    quantized::{Codes, Layout, Offsets, Packed, Scales},
};

pub(super) struct Mlx {
    /// The default mode, and the settings of single modules under their names.
    settings: Config,
}

impl Mlx {
    pub(super) fn new(settings: Config) -> Self {
        Self { settings }
    }
}

impl Dialect for Mlx {
    fn encoding(&self, module: &Module) -> Result<Encoding> {
        let own = module.names().find_map(|name| Some((self.settings.get(&name)?, name)));
        match own {
            None | Some((Value::Bool(true), _)) => mode(&self.settings, module),
            Some((Value::Bool(false), _)) => Ok(Encoding::Dense),
            // An override inherits nothing, not even the mode.
            Some((_, name)) => mode(&self.settings.section(&name)?.unwrap_or_default(), module),
        }
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        let codes = Codes::ByRow(module.words("weight", [module.rows(), layout.words])?);
        if layout.encoding.has_scale_codes() {
            let global = match module.get("global_scale") {
                Some(_) => {
                    module.scalar("global_scale", |largest| largest / (FP4_MAX * FP8_MAX))?
                }
                None => 1.0,
            };
            return Ok(Packed::new(codes, module.scale_codes("scales", layout, global)?));
        }
        let scales = Scales::Groups(module.floats("scales", 1, layout.groups)?);
        let offsets = Offsets::Biases(module.floats("biases", 1, layout.groups)?);
        Ok(Packed { offsets, ..Packed::new(codes, scales) })
    }

    /// MLX quantizes every module whose rows are whole groups.
    fn covers(&self, module: &Module) -> bool {
        let wanted = self.settings.get("group_size").and_then(parse::<u64>).unwrap_or(1);
        module.names().any(|name| self.settings.get(&name).is_some())
            || (module.spec.columns as u64).is_multiple_of(wanted)
    }
}

fn mode(settings: &Config, module: &Module) -> Result<Encoding> {
    let encoding = match settings.text("mode")?.unwrap_or("affine") {
        "affine" => {
            let sizes = settings.only(&["bits", "group_size"]);
            let sizes = sizes.with_defaults(json!({ "bits": 4, "group_size": 64 }));
            return affine(&sizes, "bits", module, AffineOffset::Bias);
        }
        "nvfp4" => Encoding::NvFp4,
        "mxfp4" => Encoding::MxFp4,
        "mxfp8" => Encoding::MxFp8,
        _ => return Err(settings.unsupported("mode", "modes: affine, nvfp4, mxfp4, mxfp8")),
    };
    for (key, fixed) in [("bits", encoding.bits()), ("group_size", encoding.group_size())] {
        if let Some(fixed) = fixed
            && settings.get(key).is_some_and(|value| parse(value) != Some(fixed))
        {
            return Err(settings.invalid(key, format!("{fixed} for {encoding}")));
        }
    }
    Ok(encoding)
}

//! NVIDIA's ModelOpt: `weight`, `weight_scale` and, for NVFP4, a `weight_scale_2` that multiplies.

use super::{Dialect, Inputs, Module, patterns::Patterns};
use crate::{
    Encoding, ModelFiles, Result,
    config::{Config, parse},
    quantized::{Codes, Layout, Packed, Scales},
};

/// Where ModelOpt also writes its settings, and sometimes only there.
pub(crate) const SIDE_FILE: &str = "hf_quant_config.json";
const ALGORITHMS: &str =
    "algorithms: NVFP4, W4A16_NVFP4, MXFP8, FP8, FP8_PER_CHANNEL_PER_TOKEN, MIXED_PRECISION";
const PER_CHANNEL: &str = "FP8_PER_CHANNEL_PER_TOKEN";

pub(super) struct ModelOpt {
    settings: Config,
    /// Under mixed precision, the settings of every quantized module.
    modules: Option<Config>,
    ignored: Patterns,
}

impl ModelOpt {
    pub(super) fn new(settings: Config) -> Result<Self> {
        let settings = settings.section("quantization")?.unwrap_or(settings);
        let modules = match settings.text("quant_algo")? {
            Some("MIXED_PRECISION") => {
                Some(settings.section("quantized_layers")?.unwrap_or_default())
            }
            _ => algorithm(&settings).map(|_| None)?,
        };
        let ignored = Patterns::read(&settings, &["ignore", "exclude_modules"])?;
        Ok(Self { settings, modules, ignored })
    }

    pub(super) fn from_side_file(files: &ModelFiles) -> Result<Option<Self>> {
        let Some(settings) = files.side_file(SIDE_FILE)? else { return Ok(None) };
        let settings = settings.section("quantization")?.unwrap_or(settings);
        // The file is also written when only the KV cache is quantized.
        settings.get("quant_algo").is_some().then(|| Self::new(settings)).transpose()
    }

    fn settings(&self, module: &Module) -> Result<Option<Config>> {
        match &self.modules {
            _ if self.ignored.matches(module) => Ok(None),
            Some(modules) => {
                module.names().find_map(|name| modules.section(&name).transpose()).transpose()
            }
            None => Ok(Some(self.settings.only(&["quant_algo", "group_size"]))),
        }
    }
}

impl Dialect for ModelOpt {
    fn encoding(&self, module: &Module) -> Result<Encoding> {
        self.settings(module)?.as_ref().map_or(Ok(Encoding::Dense), algorithm)
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        if module.get("pre_quant_scale").is_some() {
            return Err(
                module.contradiction("has a `pre_quant_scale`, which is not supported".into())
            );
        }
        let (codes, scales) = match layout.encoding {
            Encoding::NvFp4 => {
                let codes = module.fp4_codes("weight")?;
                let global = module.scalar("weight_scale_2", |factor| factor)?;
                (codes, module.scale_codes("weight_scale", layout, global)?)
            }
            Encoding::MxFp8 => {
                (module.fp8_codes()?, module.scale_codes("weight_scale", layout, 1.0)?)
            }
            _ => {
                let per_channel = self.settings(module)?.unwrap_or_default().text("quant_algo")?
                    == Some(PER_CHANNEL);
                let block_rows = if per_channel { 1 } else { module.rows() };
                (module.fp8_codes()?, Scales::Rows(module.floats("weight_scale", block_rows, 1)?))
            }
        };
        Ok(Packed::new(Codes::ByRow(codes), scales))
    }

    fn inputs(&self, module: &Module) -> Result<Option<Inputs>> {
        Ok(match self.settings(module)?.unwrap_or_default().text("quant_algo")? {
            Some("FP8") => Some(Inputs::Static),
            Some(PER_CHANNEL) => Some(Inputs::Token),
            _ => None,
        })
    }
}

fn algorithm(settings: &Config) -> Result<Encoding> {
    let encoding = match settings.text("quant_algo")? {
        Some("NVFP4" | "W4A16_NVFP4") => Encoding::NvFp4,
        Some("MXFP8") => Encoding::MxFp8,
        Some("FP8" | PER_CHANNEL) => Encoding::Fp8 { group_size: None },
        _ => return Err(settings.unsupported("quant_algo", ALGORITHMS)),
    };
    match (settings.get("group_size"), encoding.group_size()) {
        (Some(size), Some(fixed)) if parse(size) != Some(fixed) => {
            Err(settings.invalid("group_size", format!("{fixed} for {encoding}")))
        }
        _ => Ok(encoding),
    }
}

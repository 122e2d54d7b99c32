//! Picks the dialect of a folder.

use super::{Dialect, awq, compressed_tensors, fp8, gptq, mlx, modelopt, mxfp4};
use crate::{ModelFiles, Result, config::Config};

const METHODS: &str =
    "methods: awq, compressed-tensors, fp8, gptq, modelopt, mxfp4, and none for MLX";

/// The dialect that a model's settings announce, if any.
pub(crate) fn select(files: &ModelFiles) -> Result<Option<Box<dyn Dialect>>> {
    let root = files.config();
    let text = root.section("text_config")?.unwrap_or_default();
    // MLX's own section comes first: a conversion may keep the section of its source.
    for (config, key) in [root, &text]
        .into_iter()
        .flat_map(|config| [(config, "quantization"), (config, "quantization_config")])
    {
        if let Some(settings) = config.section(key)?.filter(|settings| !settings.is_empty()) {
            return by_method(settings).map(Some);
        }
    }
    Ok(modelopt::ModelOpt::from_side_file(files)?.map(|dialect| Box::new(dialect) as _))
}

fn by_method(settings: Config) -> Result<Box<dyn Dialect>> {
    let method = settings.text("quant_method")?.map(str::to_ascii_lowercase);
    Ok(match method.as_deref() {
        None if settings.get("quant_algo").is_some() => {
            Box::new(modelopt::ModelOpt::new(settings)?)
        }
        None if settings.get("bits").is_some() => Box::new(mlx::Mlx::new(settings)),
        Some("awq") => Box::new(awq::Awq::new(settings)?),
        Some("compressed-tensors") => {
            Box::new(compressed_tensors::CompressedTensors::new(&settings)?)
        }
        Some("fp8") => Box::new(fp8::Fp8::new(&settings)?),
        Some("gptq") => Box::new(gptq::Gptq::new(settings)?),
        Some("modelopt") => Box::new(modelopt::ModelOpt::new(settings)?),
        Some("mxfp4") => Box::new(mxfp4::MxFp4::new(&settings)?),
        _ => return Err(settings.unsupported("quant_method", METHODS)),
    })
}

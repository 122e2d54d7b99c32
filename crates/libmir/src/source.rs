use std::path::{Path, PathBuf};

use libmir_models::gguf;

use crate::error::{Error, Result};
#[cfg(feature = "hub")]
use crate::hub::{self, Hub, HubError, ModelId, Order};
use crate::needs::Needs;
use crate::options::LoadOptions;

/// The folder of a model, or its GGUF file. `source` is that if there is one, and otherwise a Hugging Face
/// id, of which the needed files are brought into the cache. Behind an id, a tag such as `:Q4_K_M` picks
/// a GGUF file, which is fetched whatever the needs.
pub fn locate(source: impl AsRef<Path>, needs: Needs, options: &LoadOptions) -> Result<PathBuf> {
    locate_if(source.as_ref(), needs, options, &|folder| admit(folder, options))
}

/// Weights are fetched only if `admit` takes the folder with their config.
#[cfg_attr(not(feature = "hub"), expect(unused_variables, reason = "a folder has all its files"))]
pub(crate) fn locate_if(
    source: &Path,
    needs: Needs,
    options: &LoadOptions,
    admit: &dyn Fn(&Path) -> libmir_cuda::Result<()>,
) -> Result<PathBuf> {
    let source = source.to_owned();
    if source.is_dir() || gguf::is_file(&source) {
        return match options.revision {
            Some(_) => Err(Error::RevisionOfFolder(source)),
            None => Ok(source),
        };
    }
    if source.exists() {
        return Err(Error::NotAFolder(source));
    }
    #[cfg(feature = "hub")]
    if let Some((id, tag)) = source.to_str().and_then(ModelId::parse) {
        let hub = options.hub.clone().unwrap_or_else(Hub::from_env);
        let revision = options.revision.as_deref().unwrap_or(hub::MAIN);
        let order = Order { revision, tag, needs, admit };
        return hub::fetch(&hub, id, order, &options.observer).map_err(|cause| match cause {
            HubError::Unsupported(error) => error.into(),
            cause => Error::Hub { id: id.to_string(), cause },
        });
    }
    Err(Error::NoFolder(source))
}

/// Refuses a model by its config alone, as its device would.
fn admit(folder: &Path, options: &LoadOptions) -> libmir_cuda::Result<()> {
    let mut checkpoint = libmir_models::Checkpoint::random_as(folder, options.family, 0)?;
    if let Some(format) = options.quantization {
        checkpoint = checkpoint.quantize(format)?;
    }
    if options.bf16_activations {
        checkpoint = checkpoint.with_bf16_activations();
    }
    if options.device.is_gpu() {
        libmir_cuda::CudaPlan::new(&checkpoint)?;
    }
    Ok(())
}

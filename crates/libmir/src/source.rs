use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
#[cfg(feature = "hub")]
use crate::hub::{self, Hub, HubError, ModelId};
use crate::needs::Needs;
use crate::options::LoadOptions;

/// The folder of a model. `source` is that folder if there is one, and otherwise a Hugging Face id,
/// of which the needed files are brought into the cache.
#[cfg_attr(not(feature = "hub"), expect(unused_variables, reason = "a folder has all its files"))]
pub fn locate(source: impl AsRef<Path>, needs: Needs, options: &LoadOptions) -> Result<PathBuf> {
    let source = source.as_ref().to_owned();
    if source.is_dir() {
        return match options.revision {
            Some(_) => Err(Error::RevisionOfFolder(source)),
            None => Ok(source),
        };
    }
    if source.exists() {
        return Err(Error::NotAFolder(source));
    }
    #[cfg(feature = "hub")]
    if let Some(id) = source.to_str().and_then(ModelId::parse) {
        let hub = options.hub.clone().unwrap_or_else(Hub::from_env);
        let revision = options.revision.as_deref().unwrap_or(hub::MAIN);
        return hub::fetch(&hub, id, revision, needs, &options.observer).map_err(
            |cause| match cause {
                HubError::Unsupported(error) => Error::Checkpoint(error),
                cause => Error::Hub { id: id.to_string(), cause },
            },
        );
    }
    Err(Error::NoFolder(source))
}

use std::io;
use std::path::{Path, PathBuf};

pub(super) type Result<T, E = HubError> = std::result::Result<T, E>;

/// Why a model could not be had from the Hub or its cache.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HubError {
    /// The Hub wants a token, or a better one. It says the same of a model that does not exist.
    #[error(
        "Authentication failed with status {status}. If the model exists and is private or gated, \
         ask for access on its page, and set HF_TOKEN to a valid token"
    )]
    Denied {
        /// 401 or 403.
        status: u16,
    },

    /// The model has no such branch, tag or commit.
    #[error("it has no revision `{0}`")]
    NoRevision(String),

    /// The Hub has no model of this id, or none with a `config.json`.
    #[error(
        "there is no such model with a config.json, unless it is private and needs HF_TOKEN. \
         A GGUF file needs its tag, as in OWNER/NAME:Q4_K_M"
    )]
    NoModel,

    /// A GGUF file was asked for, and the Hub does not list the model's files.
    #[error("there is no such model with a list of files, unless it is private and needs HF_TOKEN")]
    NoList,

    /// None of the model's GGUF files has the tag.
    #[error("it has no GGUF file with the tag `{tag}`; it has {}", listed(files))]
    NoVariant {
        /// What follows the id's colon.
        tag: String,
        /// The first part of each GGUF model.
        files: Vec<String>,
    },

    /// More than one of them has it.
    #[error("the tag `{tag}` fits {}: put one of those in its place", listed(files))]
    SeveralVariants {
        /// What follows the id's colon.
        tag: String,
        /// The first part of each that has it.
        files: Vec<String>,
    },

    /// The model lacks a file that is needed.
    #[error("it has no {0}")]
    NoFile(String),

    /// The Hub could not be reached, or did not answer as it should.
    #[error("cannot download {file}: {cause}")]
    Transfer {
        /// The file.
        file: String,
        /// The last failure.
        cause: String,
    },

    /// A request is sent on without end.
    #[error("there are too many redirects")]
    Redirects,

    /// The Hub may not be asked, and the cache lacks a file.
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE forbids a download")]
    NotCached(String),

    /// The Hub may not be asked, and a cached file is not what its checksum says.
    #[error("the cached {0} is damaged, and HF_HUB_OFFLINE forbids a download")]
    Damaged(String),

    /// The index of the shards cannot be followed.
    #[error("model.safetensors.index.json {0}")]
    Index(String),

    /// The model's settings are refused, so its weights were not fetched.
    #[error(transparent)]
    Unsupported(libmir_cuda::Error),

    /// A setting of the client cannot be used.
    #[error("{name} is invalid: {cause}")]
    Setting {
        /// The setting.
        name: &'static str,
        /// What is wrong with it.
        cause: String,
    },

    /// The cache cannot be read or written.
    #[error("cannot use {}: {cause}", path.display())]
    Cache {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
}

fn listed(files: &[String]) -> String {
    if files.is_empty() { "none".into() } else { files.join(", ") }
}

impl HubError {
    pub(super) fn transfer(file: &str, cause: impl ToString) -> Self {
        Self::Transfer { file: file.into(), cause: cause.to_string() }
    }

    pub(super) fn setting(name: &'static str, cause: impl ToString) -> Self {
        Self::Setting { name, cause: cause.to_string() }
    }

    pub(super) fn is_read_only(&self) -> bool {
        let kinds = [io::ErrorKind::ReadOnlyFilesystem, io::ErrorKind::PermissionDenied];
        matches!(self, Self::Cache { cause, .. } if kinds.contains(&cause.kind()))
    }

    /// For `map_err`.
    pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Cache { path: path.into(), cause }
    }
}

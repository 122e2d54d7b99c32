/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model or a step cannot be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The checkpoint cannot be read.
    #[error(transparent)]
    Model(#[from] libmir_models::Error),
    /// The options or the step are refused.
    #[error(transparent)]
    Runtime(#[from] libmir_runtime::Error),
    /// An image was given to a model that was loaded without a tower.
    #[error("the model takes no images: it was loaded without a vision tower")]
    TowerNotLoaded,
    /// One rank's part of a model was to run without the others.
    #[error("one rank's part cannot run alone: give the whole model to `ReferenceRanks`")]
    LonePart,
    /// The decoder has a part that this back end lacks.
    #[error("the CPU reference does not implement {0}")]
    Unsupported(String),
}

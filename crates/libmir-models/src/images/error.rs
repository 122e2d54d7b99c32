use super::limits::{MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE};

/// The result of working with images.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image cannot be read, or put in a prompt.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The model cannot take the image.
    #[error(transparent)]
    Model(#[from] crate::Error),

    /// The checkpoint's tower has not been added.
    #[error("the checkpoint takes no images: it was opened without `with_vision`")]
    TowerNotLoaded,

    /// The file is too long.
    #[error("the image file has {bytes} bytes, which is over the limit of {MAX_FILE_BYTES}")]
    FileTooLarge { bytes: usize },

    /// The file's header states too large a picture.
    #[error(
        "the image has {width} x {height} pixels, which is over the limit of {MAX_PIXELS} pixels \
         or {MAX_SIDE} a side"
    )]
    TooManyPixels { width: usize, height: usize },

    /// The file is of another kind.
    #[error("the file is not a PNG, JPEG or WebP image")]
    UnknownFormat,

    /// The file does not follow its format.
    #[error("the image is corrupt: {reason}")]
    Corrupt { reason: String },

    /// The prompt has too many placeholders, or too few.
    #[error(
        "the prompt has {placeholders} image placeholders (token {token}), but {expected} are \
         needed for {images} image(s)"
    )]
    PlaceholderCount { token: u32, placeholders: usize, expected: usize, images: usize },

    /// One image's placeholders are not as many as its rows.
    #[error("image {index} needs a run of {expected} placeholders, but has one of {placeholders}")]
    PlaceholderRun { index: usize, placeholders: usize, expected: usize },
}

impl Error {
    pub(super) fn corrupt(cause: impl ToString) -> Self {
        Self::Corrupt { reason: cause.to_string() }
    }
}

//! Who guesses a model's next tokens.

use std::path::PathBuf;

/// Where drafts come from. Answers are the same with any of them.
///
/// A string is `off`, `auto`, `lookup` or `mtp`, or else names a drafter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// Only requests with a drafter of their own have any.
    Off,
    /// The checkpoint's own head if it has one, or else lookup. On a GPU the head must leave room for the
    /// model's longest context.
    Auto,
    /// What followed the last tokens, earlier in the prompt or the answer.
    Lookup,
    /// The checkpoint's own head for multi-token prediction.
    OwnHead,
    /// The folder or Hugging Face id of EAGLE-3, DFlash, Gemma 4's assistant, or a small model with the
    /// same vocabulary.
    Drafter(PathBuf),
}

impl From<&str> for Speculation {
    fn from(text: &str) -> Self {
        match text {
            "off" => Self::Off,
            "auto" => Self::Auto,
            "lookup" => Self::Lookup,
            "mtp" => Self::OwnHead,
            source => Self::Drafter(source.into()),
        }
    }
}

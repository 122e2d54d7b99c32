/// The result of working with text.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why text cannot be turned into tokens, or back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A file is missing, unreadable or malformed.
    #[error(transparent)]
    File(#[from] crate::Error),

    /// The tokenizer cannot handle its input.
    #[error("the tokenizer failed: {reason}")]
    Tokenizer { reason: String },

    /// The model has no chat template. No other is ever used in its place.
    #[error("the model has no chat template")]
    NoTemplate,

    /// The model has several chat templates, but not the one needed.
    #[error("the model has no chat template named `{name}`, only {available:?}")]
    UnknownTemplate { name: String, available: Vec<String> },

    /// The chat template is malformed, or refuses the conversation.
    #[error("the chat template failed: {reason}")]
    Template { reason: String },

    /// The conversation's text is longer than [`Chat::max_bytes`](super::Chat::max_bytes).
    #[error("the conversation's text is over the limit of {limit} bytes")]
    TooLong { limit: usize },

    /// A field of a request is malformed. `field` is its path, which is empty for the whole.
    #[error("{} {cause}", if field.is_empty() { "it".into() } else { format!("`{field}`") })]
    Field { field: String, cause: String },

    /// A field of a request asks for something that is not there.
    #[error("`{field}` {cause}")]
    Unsupported { field: String, cause: String },

    /// A chat has tools, but the template shows no [`CallSyntax`](super::CallSyntax).
    #[error("this model cannot call tools: its chat template shows no known syntax for calls")]
    NoCallSyntax,

    /// The answer's grammar, or that of the tools' schemas, cannot be compiled.
    #[error("the {} cannot be enforced: {cause}", if *is_of_tools { "tools' schemas" } else { "grammar" })]
    Grammar { is_of_tools: bool, cause: String },

    /// The model's files describe no embedding that can be made.
    #[error("this model gives no embeddings: {reason}")]
    NoPooling { reason: String },

    /// One of a request's overrides is invalid.
    #[error("invalid {name}: {cause}")]
    Setting { name: &'static str, cause: String },

    /// The conversation leaves no character free to mark its control-token spellings with.
    #[error("the conversation uses every private-use character of Unicode's plane 16")]
    NoFreeCharacter,
}

impl Error {
    pub(super) fn field(field: impl Into<String>, cause: impl ToString) -> Self {
        Self::Field { field: field.into(), cause: cause.to_string() }
    }

    pub(super) fn setting(name: &'static str, cause: impl ToString) -> Self {
        Self::Setting { name, cause: cause.to_string() }
    }

    pub(super) fn tokenizer(cause: tokenizers::Error) -> Self {
        Self::Tokenizer { reason: cause.to_string() }
    }
}

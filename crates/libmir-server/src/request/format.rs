#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Text,
}

impl Endpoint {
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Text => "prompt",
        }
    }
}

/// How the client wants its answers.
#[derive(Clone, Copy)]
pub struct Format {
    pub endpoint: Endpoint,
    pub is_streamed: bool,
    pub streams_usage: bool,
    /// Present if it wants log-probabilities.
    pub top_tokens: Option<usize>,
    pub answers_per_prompt: usize,
    pub answers: usize,
    /// The tokens that each answer has in any case.
    pub least_tokens: usize,
}

use libmir_models::text::{Chat, Result, TextModel};

/// A prompt as the client sent it.
pub enum Source {
    Tokens(Vec<u32>),
    Text(String),
    Chat { chat: Box<Chat>, size: usize },
}

impl Source {
    /// The work of encoding it, in bytes of text.
    pub fn size(&self) -> usize {
        match self {
            Self::Tokens(_) => 0,
            Self::Text(text) => text.len(),
            Self::Chat { size, .. } => *size,
        }
    }

    /// A chat's tokens have one placeholder for each image.
    pub fn encode(self, model: &TextModel) -> Result<Vec<u32>> {
        match self {
            Self::Tokens(tokens) => Ok(tokens),
            Self::Text(text) => model.tokenizer().encode(&text),
            Self::Chat { chat, .. } => model.encode_chat(&chat),
        }
    }
}

use libmir_models::text::{Chat, Result, TextModel};

use super::images::ImageUrl;

/// A prompt as the client sent it.
pub enum Source {
    Tokens(Vec<u32>),
    /// With or without the tokens that the tokenizer puts around a text.
    Text {
        text: String,
        adds_tokens: bool,
    },
    Chat {
        chat: Box<Chat>,
        size: usize,
        /// The length of its tools as JSON.
        tool_bytes: usize,
        images: Vec<ImageUrl>,
    },
}

impl Source {
    /// The work of encoding it, in bytes of text.
    pub fn size(&self) -> usize {
        match self {
            Self::Tokens(_) => 0,
            Self::Text { text, .. } => text.len(),
            Self::Chat { size, .. } => *size,
        }
    }

    /// A chat's tokens have one placeholder for each image.
    pub fn encode(self, model: &TextModel) -> Result<Vec<u32>> {
        match self {
            Self::Tokens(tokens) => Ok(tokens),
            Self::Text { text, adds_tokens: true } => model.tokenizer().encode(&text),
            Self::Text { text, .. } => model.tokenizer().encode_without_added_tokens(&text),
            Self::Chat { chat, .. } => model.encode_chat(&chat),
        }
    }
}

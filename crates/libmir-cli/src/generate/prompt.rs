//! Turns what the user wrote into tokens.

use anyhow::{Result, ensure};
use libmir_models::Checkpoint;
use libmir_models::text::{Chat, Splitter, TextModel, Tokenizer};
use libmir_runtime::backend::{EmbeddingSpan, Limits};
use serde_json::{Value, json};

use super::Args;

/// Tokens that the model can run.
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub spans: Vec<EmbeddingSpan>,
    /// Whether the answer continues the text, and is no reply in a chat.
    pub is_raw: bool,
}

impl Prompt {
    /// Reads the answer. That to raw text has no reasoning.
    pub fn splitter(&self, tokenizer: &Tokenizer) -> Result<Splitter> {
        let Self { tokens, is_raw, .. } = self;
        Ok(if *is_raw {
            tokenizer.detokenizer(tokens)?.into()
        } else {
            tokenizer.splitter(tokens)?
        })
    }
}

pub struct Encoder<'a> {
    pub args: &'a Args,
    pub text: &'a TextModel,
    pub checkpoint: &'a Checkpoint,
    /// The model's own.
    pub limits: Limits,
}

impl Encoder<'_> {
    /// One user message after its images, or raw text under `--raw`.
    pub fn text(&self, text: &str) -> Result<Prompt> {
        if self.args.raw {
            return self.checked(self.text.tokenizer().encode(text)?, true);
        }
        let mut parts = vec![json!({"type": "image"}); self.args.images.files.len()];
        let content = if parts.is_empty() {
            json!(text)
        } else {
            parts.push(json!({"type": "text", "text": text}));
            json!(parts)
        };
        self.chat(vec![json!({"role": "user", "content": content})])
    }

    /// `--system` goes first, unless the chat starts with a system message of its own.
    pub fn chat(&self, messages: Vec<Value>) -> Result<Prompt> {
        let has_template = self.text.has_chat_template();
        ensure!(has_template, "the model has no chat template: use --raw to continue text");
        let has_system = messages.first().is_some_and(|first| first["role"] == "system");
        let mut chat = match &self.args.system {
            Some(system) if !has_system => Chat::new().with_message("system", system),
            _ => Chat::new(),
        };
        chat.messages.extend(messages);
        self.checked(self.text.encode_chat(&chat)?, false)
    }

    fn checked(&self, tokens: Vec<u32>, is_raw: bool) -> Result<Prompt> {
        let libmir_runtime::Prompt { tokens, spans, .. } =
            match self.args.images.read(self.checkpoint)? {
                Some((processor, images)) => processor.prompt(&tokens, &images)?,
                None => tokens.into(),
            };
        self.limits.check_tokens(&tokens)?;
        Ok(Prompt { tokens, spans, is_raw })
    }
}

//! Turns what the user wrote into tokens.

use anyhow::{Result, ensure};
use libmir::Demand;
use libmir_models::Checkpoint;
use libmir_models::text::{Chat, Message, Role, TextModel};
use libmir_runtime::backend::Limits;

use super::args::Args;

/// Tokens that the model can run, and how they are to be answered.
pub struct Prompt {
    pub input: libmir_runtime::Prompt,
    /// Whether the answer continues the text, and is no reply in a chat.
    pub is_raw: bool,
    pub demand: Demand,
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
        self.chat(vec![Message::new(Role::User, text).with_images(self.args.images.files.len())])
    }

    pub fn chat(&self, messages: Vec<Message>) -> Result<Prompt> {
        let has_template = self.text.has_chat_template();
        ensure!(has_template, "the model has no chat template: use --raw to continue text");
        let mut chat = Chat::new();
        messages.into_iter().for_each(|message| chat.push(message));
        if let Some(system) = &self.args.system {
            chat = chat.with_default_system(system);
        }
        self.checked(self.text.encode_chat(&chat)?, false)
    }

    fn checked(&self, tokens: Vec<u32>, is_raw: bool) -> Result<Prompt> {
        let input = match self.args.images.read(self.checkpoint)? {
            Some((processor, images)) => processor.prompt(&tokens, &images)?,
            None => tokens.into(),
        };
        self.limits.check_tokens(&input.tokens)?;
        let answer = self.text.request(&input.tokens, &self.args.overrides(is_raw))?.max_tokens;
        let demand = Demand { prompt: input.tokens.len(), answer: answer.unwrap_or(usize::MAX) };
        Ok(Prompt { input, is_raw, demand })
    }
}

//! Turns what the user wrote into tokens.

use anyhow::{Result, ensure};
use libmir::Demand;
use libmir_models::Checkpoint;
use libmir_models::text::{Chat, Message, RequestOverrides, Role, TextModel};
use libmir_runtime::backend::Limits;

use super::args::Args;

/// Tokens that the model can run, and how they are to be answered.
pub struct Prompt {
    pub input: libmir_runtime::Prompt,
    pub overrides: RequestOverrides,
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
    pub fn text(&self, text: &str, mut overrides: RequestOverrides) -> Result<Prompt> {
        if self.args.raw {
            overrides.is_raw = true;
            return self.checked(self.text.tokenizer().encode(text)?, overrides);
        }
        self.chat(Chat::new(), vec![self.message(text)], overrides)
    }

    pub fn message(&self, text: &str) -> Message {
        Message::new(Role::User, text).with_images(self.args.images.files.len())
    }

    /// `chat` has its settings, and no message yet.
    pub fn chat(
        &self,
        mut chat: Chat,
        messages: Vec<Message>,
        overrides: RequestOverrides,
    ) -> Result<Prompt> {
        let has_template = self.text.has_chat_template();
        ensure!(has_template, "the model has no chat template: use --raw to continue text");
        messages.into_iter().for_each(|message| chat.push(message));
        if let Some(system) = &self.args.system {
            chat = chat.with_default_system(system);
        }
        self.checked(self.text.encode_chat(&chat)?, overrides.for_chat(&chat)?)
    }

    fn checked(&self, tokens: Vec<u32>, overrides: RequestOverrides) -> Result<Prompt> {
        let input = match self.args.images.read(self.checkpoint)? {
            Some((processor, images)) => processor.prompt(&tokens, &images)?,
            None => tokens.into(),
        };
        self.limits.check_tokens(&input.tokens)?;
        let answer = self.text.request(&input.tokens, &overrides)?.max_tokens;
        let demand = Demand { prompt: input.tokens.len(), answer: answer.unwrap_or(usize::MAX) };
        Ok(Prompt { input, overrides, demand })
    }
}

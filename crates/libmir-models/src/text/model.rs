use std::path::Path;

use super::{
    Chat, Result, SamplingDefaults, Tokenizer, disguise::Disguise, generation::GenerationSettings,
    template::Templates,
};

/// All that a model's folder says about text.
#[derive(Clone, Debug)]
pub struct TextModel {
    tokenizer: Tokenizer,
    templates: Templates,
    generation: GenerationSettings,
}

impl TextModel {
    /// Reads a Hugging Face model folder, which must hold `tokenizer.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let tokenizer = Tokenizer::open(folder)?;
        let generation = GenerationSettings::read(folder, &tokenizer)?;
        Ok(Self { tokenizer, templates: Templates::read(folder)?, generation })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every token that `generation_config.json`, `config.json` or the tokenizer names as an end,
    /// in ascending order. They often disagree, and an answer ends at any of them.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.generation.stop_tokens
    }

    /// How the model's makers sample it.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.generation.sampling
    }

    /// Whether the model has a chat template. A base model has none.
    pub fn has_chat_template(&self) -> bool {
        !self.templates.is_empty()
    }

    /// The conversation as text, byte for byte as transformers renders it.
    ///
    /// The text no longer tells a message from the template. For a prompt, use
    /// [`encode_chat`](Self::encode_chat).
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        self.templates.render(chat, chat.context(), self.tokenizer.named_tokens())
    }

    /// The conversation as a prompt.
    ///
    /// Control tokens come from the template alone: their spellings inside messages, tools and
    /// variables are encoded as plain text. Otherwise the ids are those of transformers.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let context = chat.context();
        let disguise = Disguise::new(self.tokenizer.control_spellings(), &context)?;
        let context = disguise.hide_in_object(context);
        let text = self.templates.render(chat, context, self.tokenizer.named_tokens())?;
        self.tokenizer.encode_disguised(&text, &disguise)
    }
}

use std::path::Path;

use libmir_runtime::RequestOptions;

use super::{
    Chat, RequestOverrides, Result, SamplingDefaults, Splitter, Syntax, Tokenizer,
    disguise::Disguise, generation::GenerationSettings, template::Templates,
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
        let (tokenizer, templates) = (Tokenizer::open(folder)?, Templates::read(folder)?);
        let syntax = Syntax::choose(&templates.text(), |sign| tokenizer.token_id(sign).is_some());
        let generation = GenerationSettings::read(folder, &tokenizer)?;
        Ok(Self { tokenizer, templates, generation }.with_syntax(syntax))
    }

    /// Reads replies by `syntax`, and not by the one that the template or the tokenizer shows.
    #[must_use]
    pub fn with_syntax(self, syntax: &'static Syntax) -> Self {
        Self { tokenizer: self.tokenizer.with_syntax(syntax), ..self }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every token that `generation_config.json`, `config.json` or the tokenizer names as an end,
    /// and those that hand over to a tool, in ascending order. An answer ends at any of them.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.generation.stop_tokens
    }

    /// How the model's makers sample it.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.generation.sampling
    }

    /// The options of one answer to `prompt`: all of the model's generation settings with the
    /// caller's laid over them, and a decoder that tells reasoning from the answer.
    pub fn request(&self, prompt: &[u32], overrides: &RequestOverrides) -> Result<RequestOptions> {
        let decoder = if overrides.is_raw {
            Splitter::from(self.tokenizer.detokenizer(prompt)?)
        } else {
            self.tokenizer.splitter(prompt)?
        };
        Ok(self.generation.request(prompt.len(), overrides)?.with_decoder(decoder))
    }

    /// Fails if a chat template does not parse. [`open`](Self::open) accepts such a model, since it
    /// still takes raw prompts.
    pub fn check_chat_templates(&self) -> Result<()> {
        self.templates.check()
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

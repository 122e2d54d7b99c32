use std::{path::Path, sync::Arc};

use jiff::ZonedDateTime;
use libmir_runtime::RequestOptions;

use super::{
    Chat, Error, RequestOverrides, Result, SamplingDefaults, Splitter, Syntax, Tokenizer,
    generation::GenerationSettings,
    jinja::Setting,
    prompt::{self, Controls, Disguise},
    template::Templates,
};

/// All that a model's folder says about text.
#[derive(Clone, Debug)]
pub struct TextModel {
    tokenizer: Tokenizer,
    templates: Templates,
    generation: GenerationSettings,
    controls: Controls,
}

impl TextModel {
    /// Reads a Hugging Face model folder, which must hold `tokenizer.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let tokenizer = Tokenizer::open(folder)?;
        let templates = Templates::read(folder, tokenizer.named_tokens())?;
        let generation = GenerationSettings::read(folder, &tokenizer)?;
        let syntax = Syntax::choose(&templates.text(), |sign| tokenizer.token_id(sign).is_some());
        Ok(Self::new(tokenizer.with_syntax(syntax), templates, generation))
    }

    /// Reads replies by `syntax`, and not by the one that the template or the tokenizer shows.
    #[must_use]
    pub fn with_syntax(self, syntax: &'static Syntax) -> Self {
        Self::new(self.tokenizer.with_syntax(syntax), self.templates, self.generation)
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

    /// The conversation as text, byte for byte as transformers renders it. But where a template
    /// would lose a message's content, as a string or as a list of parts, it gets the other form.
    ///
    /// The text no longer tells a message from the template. For a prompt, use
    /// [`encode_chat`](Self::encode_chat).
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let template = self.templates.select(chat)?;
        template.render(template.context(chat), &setting(chat))
    }

    /// The conversation as a prompt.
    ///
    /// Control tokens and markers come from the template alone: their spellings inside messages,
    /// tools and variables are encoded as plain text. Otherwise the ids are those of transformers.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let (template, setting) = (self.templates.select(chat)?, setting(chat));
        let mut context = template.context(chat);
        let mut text = template.render(context.clone(), &setting)?;
        let disguise = Disguise::new(&self.controls, &text)?;
        if disguise.hide(&mut context) {
            let stand_ins = Arc::clone(&disguise.stand_ins);
            let setting = Setting { stand_ins, max_bytes: None, ..setting };
            text = disguise.mark(&text, &template.render(context, &setting)?)?;
        }
        prompt::encode(self.tokenizer.inner(), &self.controls, &text, &disguise.stand_ins)
            .map_err(Error::tokenizer)
    }

    fn new(tokenizer: Tokenizer, templates: Templates, generation: GenerationSettings) -> Self {
        let controls = Controls::new(&tokenizer, &templates.text());
        Self { tokenizer, templates, generation, controls }
    }
}

fn setting(chat: &Chat) -> Setting {
    let time = chat.time.unwrap_or_else(|| ZonedDateTime::now().datetime());
    Setting { time, max_bytes: chat.max_bytes, ..Setting::default() }
}

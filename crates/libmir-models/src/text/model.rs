use std::{path::Path, sync::Arc};

use jiff::ZonedDateTime;
use serde_json::{Map, Value};

use super::{
    CallSyntax, Chat, Error, Pooling, Result, SamplingDefaults, Syntax, Tokenizer,
    files::read_template,
    generation::GenerationSettings,
    gguf,
    grammar::Vocabulary,
    jinja::{Context, Setting},
    prompt::{self, Controls, Disguise},
    template::{Template, Templates},
};
use crate::{
    config::Config,
    gguf::{Metadata, metadata_at},
};

/// All that a model's folder says about text.
#[derive(Clone, Debug)]
pub struct TextModel {
    tokenizer: Tokenizer,
    templates: Templates,
    /// Those of every chat that does not set them.
    variables: Map<String, Value>,
    calls: Option<&'static CallSyntax>,
    pooling: Result<Pooling, String>,
    controls: Controls,
    pub(super) generation: GenerationSettings,
    pub(super) vocabulary: Vocabulary,
}

impl TextModel {
    /// Reads a Hugging Face model folder, which must hold `tokenizer.json`, or a
    /// [GGUF file](crate::gguf).
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if let Some(metadata) = metadata_at(folder)? {
            return Self::embedded(&metadata);
        }
        let tokenizer = Tokenizer::open(folder)?;
        let templates = Templates::read(folder, tokenizer.named_tokens())?;
        let pooling = Pooling::open(folder).map_err(|error| match error {
            Error::NoPooling { reason } => reason,
            other => other.to_string(),
        });
        let generation = GenerationSettings::read(folder, &tokenizer)?;
        Ok(Self::new(tokenizer, templates, generation, pooling))
    }

    fn embedded(metadata: &Metadata) -> Result<Self> {
        let tokenizer = Tokenizer::embedded(metadata)?;
        let templates = Templates::named(gguf::templates(metadata)?, tokenizer.named_tokens());
        let settings = gguf::generation_config(metadata, |it| tokenizer.added_token_id(it))?;
        let generation = GenerationSettings::new(Config::default(), Some(settings), &tokenizer)?;
        let pooling = Err("the pooling of a GGUF file is not read".into());
        Ok(Self::new(tokenizer, templates, generation, pooling))
    }

    fn new(
        tokenizer: Tokenizer,
        templates: Templates,
        generation: GenerationSettings,
        pooling: Result<Pooling, String>,
    ) -> Self {
        let model = Self {
            generation,
            vocabulary: Vocabulary::new(&tokenizer, &[], std::iter::empty()),
            controls: Controls::default(),
            variables: Map::new(),
            calls: None,
            pooling,
            tokenizer,
            templates,
        };
        model.with_shown_syntaxes()
    }

    /// Takes the chat template in the file at `path` in place of its own, with the syntaxes that it shows.
    pub fn with_chat_template(self, path: impl AsRef<Path>) -> Result<Self> {
        let templates =
            Templates::only(read_template(path.as_ref())?, self.tokenizer.named_tokens());
        Ok(Self { templates, ..self }.with_shown_syntaxes())
    }

    /// Gives the template these variables, where a chat does not set them.
    #[must_use]
    pub fn with_variables(self, variables: Map<String, Value>) -> Self {
        Self { variables, ..self }
    }

    /// Reads replies by `syntax`, and not by the one that the template or the tokenizer shows.
    #[must_use]
    pub fn with_syntax(self, syntax: &'static Syntax) -> Self {
        let calls = self.calls;
        self.with_syntaxes(syntax, calls)
    }

    /// Reads calls of tools by `calls`, and not by the syntax that the template shows.
    #[must_use]
    pub fn with_call_syntax(self, calls: &'static CallSyntax) -> Self {
        let syntax = self.tokenizer.syntax();
        self.with_syntaxes(syntax, Some(calls))
    }

    /// How the model writes calls of tools, if that is known.
    pub fn call_syntax(&self) -> Option<&'static CallSyntax> {
        self.calls
    }

    /// How the model makes embeddings, or why it makes none.
    pub fn pooling(&self) -> Result<&Pooling> {
        self.pooling.as_ref().map_err(|reason| Error::NoPooling { reason: reason.clone() })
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
    /// would refuse or lose a part of it, such as a second call or a list of parts, that gets another form.
    ///
    /// The text no longer tells a message from the template. For a prompt, use
    /// [`encode_chat`](Self::encode_chat).
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let template = self.templates.select(chat)?;
        template.render_chat(chat, self.context(template, chat)?, &setting(chat))
    }

    /// The conversation as a prompt.
    ///
    /// Control tokens and markers come from the template alone: their spellings inside messages,
    /// tools and variables are encoded as plain text. Otherwise the ids are those of transformers.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let (template, setting) = (self.templates.select(chat)?, setting(chat));
        let mut context = self.context(template, chat)?;
        let mut text = template.render_chat(chat, context.clone(), &setting)?;
        let disguise = Disguise::new(&self.controls, &text)?;
        if disguise.hide(&mut context) {
            let stand_ins = Arc::clone(&disguise.stand_ins);
            let setting = Setting { stand_ins, max_bytes: None, ..setting };
            text = disguise.mark(&text, &template.render_chat(chat, context, &setting)?)?;
        }
        prompt::encode(self.tokenizer.inner(), &self.controls, &text, &disguise.stand_ins)
            .map_err(Error::tokenizer)
    }

    fn context(&self, template: &Template, chat: &Chat) -> Result<Context> {
        let mut context = template.context(chat, self.calls)?;
        for (name, value) in &self.variables {
            context.entry(name).or_insert_with(|| value.clone());
        }
        Ok(context)
    }

    fn with_shown_syntaxes(self) -> Self {
        let text = self.templates.text();
        let syntax = Syntax::choose(&text, |sign| self.tokenizer.token_id(sign).is_some());
        self.with_syntaxes(syntax, CallSyntax::choose(&text))
    }

    fn with_syntaxes(
        mut self,
        syntax: &'static Syntax,
        calls: Option<&'static CallSyntax>,
    ) -> Self {
        self.templates.forget_habits();
        let tokenizer = self.tokenizer.with_syntax(syntax);
        let controls = Controls::new(&tokenizer, &self.templates.text(), calls);
        let of_calls = tokenizer.marker_tokens(calls.into_iter().flat_map(CallSyntax::markers));
        let markers = controls.tokens().chain(of_calls.into_iter().map(|(token, _)| token));
        let vocabulary = Vocabulary::new(&tokenizer, &self.generation.stop_tokens, markers);
        Self { tokenizer, calls, controls, vocabulary, ..self }
    }
}

fn setting(chat: &Chat) -> Setting {
    let time = chat.time.unwrap_or_else(|| ZonedDateTime::now().datetime());
    Setting { time, max_bytes: chat.max_bytes, ..Setting::default() }
}

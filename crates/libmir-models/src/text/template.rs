//! Finds a model's chat templates, and picks one for a conversation.

use std::{collections::BTreeMap, path::Path, sync::OnceLock};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Chat, Error, Result,
    content::ContentForms,
    files::{
        PROCESSOR_TEMPLATE, TEMPLATE, TOKENIZER_CONFIG_FILE, TOOL_TEMPLATE, optional_template,
    },
    jinja::{Context, Setting, Source},
    tokenizer::NamedTokens,
};
use crate::file::optional_json;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// One chat template. It is compiled when used, so a broken one does not stop raw prompts.
#[derive(Clone, Debug)]
pub(super) struct Template {
    source: Source,
    /// Each is a variable, unless the caller sets one of its name.
    tokens: NamedTokens,
    forms: OnceLock<ContentForms>,
}

impl Template {
    /// The variables that come from the caller.
    pub(super) fn context(&self, chat: &Chat) -> Context {
        let forms = self.forms.get_or_init(|| {
            ContentForms::of(|messages| self.render(trial(messages), &Setting::default()).ok())
        });
        chat.context(chat.messages.iter().map(|message| forms.fit(message.clone())).collect())
    }

    pub(super) fn render(&self, context: Context, setting: &Setting) -> Result<String> {
        self.source.render(&self.with_tokens(context), setting)
    }

    fn check(&self) -> Result<()> {
        self.source
            .check(&self.with_tokens(self.context(&Chat::new().with_message("user", "Hello"))))
    }

    fn with_tokens(&self, mut context: Context) -> Context {
        for (role, spelling) in &self.tokens {
            context.entry(role).or_insert_with(|| spelling.as_str().into());
        }
        context
    }
}

/// The variables of a conversation that only tries a template out. One for tools needs a list.
fn trial(messages: Vec<Value>) -> Context {
    let mut chat = Chat::new();
    chat.tools = Some(Vec::new());
    chat.context(messages)
}

/// A model's templates, by name.
#[derive(Clone, Debug)]
pub(super) struct Templates(BTreeMap<String, Template>);

impl Templates {
    /// Takes the first that the folder has of: template files, the tokenizer's configuration, and
    /// the file of a multimodal processor.
    pub(super) fn read(folder: &Path, tokens: &NamedTokens) -> Result<Self> {
        let mut sources = BTreeMap::new();
        for (name, file) in [(DEFAULT, TEMPLATE), (TOOL_USE, TOOL_TEMPLATE)] {
            sources.extend(optional_template(folder, file)?.map(|source| (name.into(), source)));
        }
        for file in [TOKENIZER_CONFIG_FILE, PROCESSOR_TEMPLATE] {
            if sources.is_empty() {
                sources = optional_json(folder, file)?.map(Config::sources).unwrap_or_default();
            }
        }
        let template = |text| Template {
            source: Source::new(text),
            tokens: tokens.clone(),
            forms: OnceLock::new(),
        };
        Ok(Self(sources.into_iter().map(|(name, text)| (name, template(text))).collect()))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The text of them all.
    pub(super) fn text(&self) -> String {
        self.0.values().map(|template| template.source.text()).collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.0.values().try_for_each(Template::check)
    }

    pub(super) fn select(&self, chat: &Chat) -> Result<&Template> {
        if self.is_empty() {
            return Err(Error::NoTemplate);
        }
        let name = match &chat.template_name {
            Some(name) => name,
            None if chat.tools.is_some() && self.0.contains_key(TOOL_USE) => TOOL_USE,
            None => DEFAULT,
        };
        self.0.get(name).ok_or_else(|| Error::UnknownTemplate {
            name: name.into(),
            available: self.0.keys().cloned().collect(),
        })
    }
}

#[derive(Deserialize)]
struct Config {
    chat_template: Option<Stored>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`chat_template` must be a string or a list of named templates")]
enum Stored {
    One(String),
    List(Vec<Named>),
    ByName(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl Config {
    fn sources(self) -> BTreeMap<String, String> {
        match self.chat_template {
            None => BTreeMap::new(),
            Some(Stored::One(source)) => [(DEFAULT.into(), source)].into(),
            Some(Stored::List(list)) => list.into_iter().map(|t| (t.name, t.template)).collect(),
            Some(Stored::ByName(sources)) => sources,
        }
    }
}

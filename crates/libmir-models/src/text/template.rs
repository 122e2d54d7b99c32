//! Finds a model's chat templates, and picks one for a conversation.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    Chat, Error, Result,
    dialect::{self, Source},
    files::{
        PROCESSOR_TEMPLATE, TEMPLATE, TOKENIZER_CONFIG_FILE, TOOL_TEMPLATE, optional_template,
    },
    tokenizer::NamedTokens,
};
use crate::file::optional_json;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// Sources by name. They are compiled when used, so a broken one does not stop raw prompts.
#[derive(Clone, Debug)]
pub(super) struct Templates(BTreeMap<String, Source>);

impl Templates {
    /// Takes the first that the folder has of: template files, the tokenizer's configuration, and
    /// the file of a multimodal processor.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut sources = BTreeMap::new();
        for (name, file) in [(DEFAULT, TEMPLATE), (TOOL_USE, TOOL_TEMPLATE)] {
            sources.extend(optional_template(folder, file)?.map(|source| (name.into(), source)));
        }
        for file in [TOKENIZER_CONFIG_FILE, PROCESSOR_TEMPLATE] {
            if sources.is_empty() {
                sources = optional_json(folder, file)?.map(Config::sources).unwrap_or_default();
            }
        }
        Ok(Self(sources.into_iter().map(|(name, text)| (name, Source::new(text))).collect()))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The text of them all.
    pub(super) fn text(&self) -> String {
        self.0.values().map(Source::text).collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.0.values().try_for_each(Source::check).map_err(Error::template)
    }

    pub(super) fn render(
        &self,
        chat: &Chat,
        mut context: Map<String, Value>,
        tokens: &NamedTokens,
    ) -> Result<String> {
        for (role, spelling) in tokens {
            context.entry(role).or_insert_with(|| spelling.as_str().into());
        }
        let text = dialect::render(self.select(chat)?, &context, chat).map_err(Error::template)?;
        match chat.max_bytes {
            Some(limit) if text.len() > limit => Err(Error::TooLong { limit }),
            _ => Ok(text),
        }
    }

    fn select(&self, chat: &Chat) -> Result<&Source> {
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

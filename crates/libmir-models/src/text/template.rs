//! Finds a model's chat templates, and picks one for a conversation.

use std::{collections::BTreeMap, path::Path, sync::OnceLock};

use serde::Deserialize;
use serde_json::Value;

use super::{
    CallSyntax, Chat, Effort, Error, Result,
    content::ContentForms,
    files::{
        PROCESSOR_TEMPLATE, TEMPLATE, TOKENIZER_CONFIG_FILE, TOOL_TEMPLATE, optional_template,
    },
    habits::Habits,
    jinja::{Context, Setting, Source},
    tokenizer::NamedTokens,
};
use crate::file::optional_json;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// Stands at the end of a message that is to be continued, for the text to be cut there.
const CUT: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// The variables by which templates turn reasoning on and off, and the one that sets its level.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
const EFFORT: &str = "reasoning_effort";

/// One chat template. It is compiled when used, so a broken one does not stop raw prompts.
#[derive(Clone, Debug)]
pub(super) struct Template {
    source: Source,
    /// Each is a variable, unless the caller sets one of its name.
    tokens: NamedTokens,
    /// These three are learnt by trying it out.
    forms: OnceLock<ContentForms>,
    habits: OnceLock<Habits>,
    efforts: OnceLock<Vec<&'static str>>,
}

impl Template {
    fn new(text: String, tokens: &NamedTokens) -> Self {
        let (forms, habits, efforts) = Default::default();
        Self { source: Source::new(text), tokens: tokens.clone(), forms, habits, efforts }
    }

    /// The variables that come from the caller, for a model that writes its `calls` so.
    pub(super) fn context(
        &self,
        chat: &Chat,
        calls: Option<&'static CallSyntax>,
    ) -> Result<Context> {
        let mut messages = chat.messages.clone();
        if chat.continue_final_message {
            mark_cut(messages.last_mut()).ok_or_else(|| {
                Error::field("continue_final_message", "needs a last message that ends in text")
            })?;
        }
        let is_plain = |(index, message): (usize, &Value)| {
            message["tool_calls"].is_null()
                && message["role"] != "tool"
                && (index == 0 || message["role"] != "system")
        };
        if chat.tools.is_some() || !messages.iter().enumerate().all(is_plain) {
            let tools = chat.listed_tools().map_or(&[][..], Vec::as_slice);
            self.habits(calls).fit(&mut messages, tools);
        }
        let mut context = chat.context(self.fit_forms(messages));
        if let Some(effort) = chat.reasoning_effort {
            let switches = SWITCHES.map(|name| (name, Value::from(effort != Effort::None)));
            let level = effort.nearest(self.efforts()).map(|name| (EFFORT, name.into()));
            for (name, value) in switches.into_iter().chain(level) {
                context.entry(name).or_insert(value);
            }
        }
        Ok(context)
    }

    /// The text of a chat's `context`, cut within its last message if that is to be continued.
    pub(super) fn render_chat(
        &self,
        chat: &Chat,
        context: Context,
        setting: &Setting,
    ) -> Result<String> {
        let text = self.render(context, setting)?;
        if !chat.continue_final_message {
            return Ok(text);
        }
        let lost = || Error::Template {
            reason: "it leaves out the message that is to be continued".into(),
        };
        let (kept, rest) = text.split_at(text.rfind(CUT.trim_end()).ok_or_else(lost)?);
        // A template that trims the mark would have trimmed the message.
        Ok(if rest.starts_with(CUT) { kept } else { kept.trim_end() }.into())
    }

    fn render(&self, context: Context, setting: &Setting) -> Result<String> {
        self.source.render(&self.with_tokens(context), setting)
    }

    /// The text of a conversation that only tries the template out. One for tools needs a list.
    fn trial(&self, mut chat: Chat, messages: Vec<Value>) -> Option<String> {
        chat.tools.get_or_insert_default();
        self.render(chat.context(messages), &Setting::default()).ok()
    }

    fn fit_forms(&self, messages: Vec<Value>) -> Vec<Value> {
        let forms = self
            .forms
            .get_or_init(|| ContentForms::of(|messages| self.trial(Chat::new(), messages)));
        messages.into_iter().map(|message| forms.fit(message)).collect()
    }

    fn habits(&self, calls: Option<&'static CallSyntax>) -> &Habits {
        let render = |messages, tools| {
            self.trial(Chat { tools: Some(tools), ..Chat::new() }, self.fit_forms(messages))
        };
        self.habits.get_or_init(|| Habits::of(calls, render))
    }

    fn efforts(&self) -> &[&'static str] {
        let takes = |name: &str| {
            let chat = Chat::new().with_message("user", "Hello").with_variable(EFFORT, name);
            let messages = self.fit_forms(chat.messages.clone());
            self.trial(chat, messages).is_some()
        };
        let spells = |name: &str| {
            ["'", "\""]
                .iter()
                .any(|quote| self.source.text().contains(&format!("{quote}{name}{quote}")))
        };
        self.efforts.get_or_init(|| Effort::known(takes, spells))
    }

    fn check(&self) -> Result<()> {
        let context = self.context(&Chat::new().with_message("user", "Hello"), None)?;
        self.source.check(&self.with_tokens(context))
    }

    fn with_tokens(&self, mut context: Context) -> Context {
        for (role, spelling) in &self.tokens {
            context.entry(role).or_insert_with(|| spelling.as_str().into());
        }
        context
    }
}

fn mark_cut(message: Option<&mut Value>) -> Option<()> {
    let text = match message?.get_mut("content")? {
        Value::Array(parts) => parts.last_mut()?.get_mut("text")?,
        content => content,
    };
    *text = (text.as_str()?.to_owned() + CUT).into();
    Some(())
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
        Ok(Self(
            sources.into_iter().map(|(name, text)| (name, Template::new(text, tokens))).collect(),
        ))
    }

    /// The default one has an empty name.
    pub(super) fn named(sources: BTreeMap<&str, &str>, tokens: &NamedTokens) -> Self {
        let name = |name: &str| if name.is_empty() { DEFAULT } else { name }.into();
        Self(
            sources
                .iter()
                .map(|(it, &text)| (name(it), Template::new(text.into(), tokens)))
                .collect(),
        )
    }

    pub(super) fn only(text: String, tokens: &NamedTokens) -> Self {
        Self([(DEFAULT.into(), Template::new(text, tokens))].into())
    }

    /// Forgets what was learnt for another syntax of calls.
    pub(super) fn forget_habits(&mut self) {
        self.0.values_mut().for_each(|template| drop(template.habits.take()));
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
            None if chat.listed_tools().is_some() && self.0.contains_key(TOOL_USE) => TOOL_USE,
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

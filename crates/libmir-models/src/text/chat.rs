use jiff::civil::DateTime;
use serde_json::{Map, Value, json};

use super::message::{Message, Role};

/// A conversation, and all else that a chat template is given.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// The messages as transformers takes them: objects with `role`, `content` and so on.
    pub messages: Vec<Value>,
    /// JSON schemas of the tools that the model may call.
    pub tools: Option<Vec<Value>>,
    /// Further variables of the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether the text ends by opening the model's turn. Default: true.
    pub add_generation_prompt: bool,
    /// Picks one of several templates. Default: `tool_use` if there are tools and the model has
    /// such a template, and otherwise `default`.
    pub template_name: Option<String>,
    /// What `strftime_now` formats. Default: the local time.
    pub time: Option<DateTime>,
    /// The longest text that the template may give. It is stopped early if it writes far more.
    /// Default: no limit but its steps.
    pub max_bytes: Option<usize>,
}

impl Default for Chat {
    fn default() -> Self {
        Self {
            messages: Vec::new(),
            tools: None,
            variables: Map::new(),
            add_generation_prompt: true,
            template_name: None,
            time: None,
            max_bytes: None,
        }
    }
}

impl Chat {
    /// A conversation with no messages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a message of plain text.
    #[must_use]
    pub fn with_message(mut self, role: &str, content: &str) -> Self {
        self.messages.push(json!({ "role": role, "content": content }));
        self
    }

    /// Appends a message, in the form that templates take.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message.into_json());
    }

    /// Puts a system message first, unless the conversation starts with one.
    #[must_use]
    pub fn with_default_system(mut self, text: &str) -> Self {
        if self.messages.first().is_none_or(|first| first["role"] != "system") {
            self.messages.insert(0, Message::new(Role::System, text).into_json());
        }
        self
    }

    /// Sets one of the [`variables`](Self::variables).
    #[must_use]
    pub fn with_variable(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// All that the caller gives to the template, by variable name, with these `messages`.
    pub(super) fn context(&self, messages: Vec<Value>) -> Map<String, Value> {
        let mut context = self.variables.clone();
        context.insert("messages".into(), messages.into());
        context.insert("tools".into(), json!(self.tools));
        context.insert("add_generation_prompt".into(), self.add_generation_prompt.into());
        context.entry("documents").or_insert(Value::Null);
        context
    }
}

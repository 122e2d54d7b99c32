use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Error, Result};

/// Who speaks in a [`Message`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Instructions. OpenAI's `developer` is read as this.
    System,
    /// The user.
    User,
    /// The model.
    Assistant,
    /// A tool, with its result.
    Tool,
    /// A role that only some templates know.
    Other(String),
}

impl Role {
    /// Its name in a chat template.
    pub fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Other(name) => name,
        }
    }
}

impl From<&str> for Role {
    fn from(name: &str) -> Self {
        match name {
            "system" | "developer" => Self::System,
            "user" => Self::User,
            "assistant" => Self::Assistant,
            "tool" => Self::Tool,
            other => Self::Other(other.into()),
        }
    }
}

/// A part of a [`Message`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Content {
    /// Plain text.
    Text(String),
    /// The place of an image. The value is the part as it was sent, without its `type`, and no
    /// template sees it.
    Image(Value),
}

/// One turn of a conversation, whichever API it came through.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// Parts without an image become the lines of one string, which most templates need.
    pub content: Vec<Content>,
    /// The speaker's name.
    pub name: Option<String>,
    /// What the model thought before it answered.
    pub reasoning: Option<String>,
    /// The calls that the model made, as the template takes them.
    pub tool_calls: Vec<Value>,
    /// Further fields, which the template gets as they are.
    pub others: Map<String, Value>,
}

impl Message {
    /// A message of plain text.
    pub fn new(role: impl Into<Role>, text: impl Into<String>) -> Self {
        let (name, reasoning, tool_calls, others) = Default::default();
        let (role, content) = (role.into(), vec![Content::Text(text.into())]);
        Self { role, content, name, reasoning, tool_calls, others }
    }

    /// Puts the places of so many images before the content.
    #[must_use]
    pub fn with_images(mut self, count: usize) -> Self {
        self.content.splice(..0, vec![Content::Image(Value::Null); count]);
        self
    }

    /// Reads a message of OpenAI's API. A null field counts as absent.
    pub fn from_json(message: Value) -> Result<Self> {
        let mut fields = Fields::new(String::new(), message)?;
        let role = fields.require_text("role")?.as_str().into();
        let tool_calls: Vec<_> = fields.take("tool_calls", "a list")?.unwrap_or_default();
        let content = match fields.members.shift_remove("content") {
            Some(Value::String(text)) => vec![Content::Text(text)],
            Some(Value::Array(parts)) => {
                parts.into_iter().enumerate().map(part).collect::<Result<_>>()?
            }
            None if !tool_calls.is_empty() => Vec::new(),
            _ => return Err(fields.invalid("content", "a string or a list of parts")),
        };
        let name = fields.take("name", "a string")?;
        let reasoning = fields.take("reasoning", "a string")?;
        let reasoning = fields.take("reasoning_content", "a string")?.or(reasoning);
        Ok(Self { role, content, name, reasoning, tool_calls, others: fields.members })
    }

    /// The message as chat templates take it. They disagree on the name of the reasoning.
    pub(super) fn into_json(self) -> Value {
        let parts = self.content.into_iter().map(|part| match part {
            Content::Text(text) => json!({"type": "text", "text": text}),
            Content::Image(_) => json!({"type": "image"}),
        });
        let parts: Vec<_> = parts.collect();
        let content = joined_text(&parts).map_or_else(|| parts.into(), Value::String);
        let calls = (!self.tool_calls.is_empty()).then(|| self.tool_calls.into());
        let fields = [
            ("role", Some(self.role.name().into())),
            ("content", Some(content)),
            ("name", self.name.map(Value::String)),
            ("reasoning", self.reasoning.clone().map(Value::String)),
            ("reasoning_content", self.reasoning.map(Value::String)),
            ("tool_calls", calls),
        ];
        let fields = fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
        fields.chain(self.others).collect()
    }
}

/// The parts as lines of one string, if all of them are text.
pub(super) fn joined_text(parts: &[Value]) -> Option<String> {
    let lines = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
    Some(lines.collect::<Option<Vec<_>>>()?.join("\n"))
}

fn part((index, part): (usize, Value)) -> Result<Content> {
    let mut fields = Fields::new(format!("content[{index}]"), part)?;
    match fields.require_text("type")?.as_str() {
        "text" => fields.require_text("text").map(Content::Text),
        "image_url" | "image" => Ok(Content::Image(fields.members.into())),
        _ => Err(fields.invalid("type", "text or image_url")),
    }
}

/// The members of an object that have not been taken, and its path in the message.
struct Fields {
    path: String,
    members: Map<String, Value>,
}

impl Fields {
    fn new(path: String, object: Value) -> Result<Self> {
        let Value::Object(mut members) = object else {
            return Err(Error::Message { field: path, cause: "must be an object".into() });
        };
        members.retain(|_, value| !value.is_null());
        Ok(Self { path, members })
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str, expected: &str) -> Result<Option<T>> {
        let value = self.members.shift_remove(key).map(serde_json::from_value);
        value.transpose().map_err(|_| self.invalid(key, expected))
    }

    fn require_text(&mut self, key: &str) -> Result<String> {
        self.take(key, "a string")?.ok_or_else(|| self.invalid(key, "a string"))
    }

    fn invalid(&self, key: &str, expected: &str) -> Error {
        let field = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Error::Message { field, cause: format!("must be {expected}") }
    }
}

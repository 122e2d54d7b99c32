use serde_json::{Map, Value, json};

use super::{Fields, Result};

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

/// An earlier call of a tool, in a [`Message`] of the model's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// What its result refers to it by.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// Its arguments.
    pub arguments: Map<String, Value>,
}

impl Call {
    /// `arguments` are an object, or the text of one. Any others count as none, so that a call which was
    /// cut off does not spoil the rest of its conversation.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<Value>,
    ) -> Self {
        let arguments = match arguments.into() {
            Value::Object(members) => members,
            other => serde_json::from_str(other.as_str().unwrap_or_default()).unwrap_or_default(),
        };
        Self { id: id.into(), name: name.into(), arguments }
    }

    fn read(mut fields: Fields) -> Result<Self> {
        let id: String = fields.take("id")?.unwrap_or_default();
        let mut function =
            if fields.has("name") { fields } else { fields.take_object("function")? };
        Ok(Self::new(id, function.require::<String>("name")?, function.take_value("arguments")))
    }

    fn into_json(self) -> Value {
        let function = json!({"name": self.name, "arguments": self.arguments});
        json!({"id": self.id, "type": "function", "function": function})
    }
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
    /// The calls that the model made.
    pub tool_calls: Vec<Call>,
    /// The id of the call whose result this is.
    pub tool_call_id: Option<String>,
    /// Further fields, which the template gets as they are.
    pub others: Map<String, Value>,
}

impl Message {
    /// A message of plain text.
    pub fn new(role: impl Into<Role>, text: impl Into<String>) -> Self {
        Self { content: vec![Content::Text(text.into())], ..Self::empty(role) }
    }

    /// A message that holds nothing yet.
    pub fn empty(role: impl Into<Role>) -> Self {
        let (content, name, reasoning, tool_calls, tool_call_id, others) = Default::default();
        Self { role: role.into(), content, name, reasoning, tool_calls, tool_call_id, others }
    }

    /// The result of the call with this id.
    pub fn result(id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { tool_call_id: Some(id.into()), ..Self::new(Role::Tool, text) }
    }

    /// Puts the places of so many images before the content.
    #[must_use]
    pub fn with_images(mut self, count: usize) -> Self {
        self.content.splice(..0, vec![Content::Image(Value::Null); count]);
        self
    }

    /// Reads a message of OpenAI's API. A null field counts as absent.
    pub fn from_json(message: Value) -> Result<Self> {
        Self::read(Fields::new("", message)?)
    }

    /// The same, with errors that name the message's place in a request.
    pub fn read(mut fields: Fields) -> Result<Self> {
        let mut message = Self::empty(fields.require::<String>("role")?.as_str());
        match fields.take_parts("content")? {
            Some(parts) => message.content = parts.into_iter().map(part).collect::<Result<_>>()?,
            None if matches!(message.role, Role::Assistant | Role::Tool) => {}
            None => return Err(fields.invalid("content", "must be a string or a list of parts")),
        }
        let calls = fields.take_objects("tool_calls")?.into_iter().map(Call::read);
        message.tool_calls = calls.collect::<Result<_>>()?;
        message.tool_call_id = fields.take("tool_call_id")?;
        message.name = fields.take("name")?;
        let reasoning = fields.take("reasoning")?;
        message.reasoning = fields.take("reasoning_content")?.or(reasoning);
        Ok(Self { others: fields.into_rest(), ..message })
    }

    /// The message as chat templates take it. They disagree on the name of the reasoning.
    pub(super) fn into_json(self) -> Value {
        let parts = self.content.into_iter().map(|part| match part {
            Content::Text(text) => json!({"type": "text", "text": text}),
            Content::Image(_) => json!({"type": "image"}),
        });
        let parts: Vec<_> = parts.collect();
        let content = joined_text(&parts).map_or_else(|| parts.into(), Value::String);
        let has_calls = !self.tool_calls.is_empty();
        let calls = has_calls.then(|| self.tool_calls.into_iter().map(Call::into_json).collect());
        let fields = [
            ("role", Some(self.role.name().into())),
            ("content", Some(content)),
            ("name", self.name.map(Value::String)),
            ("reasoning", self.reasoning.clone().map(Value::String)),
            ("reasoning_content", self.reasoning.map(Value::String)),
            ("tool_calls", calls),
            ("tool_call_id", self.tool_call_id.map(Value::String)),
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

fn part(mut fields: Fields) -> Result<Content> {
    match fields.require::<String>("type")?.as_str() {
        "text" => fields.require("text").map(Content::Text),
        "refusal" => fields.require("refusal").map(Content::Text),
        "image_url" | "image" => Ok(Content::Image(fields.into_rest().into())),
        _ => Err(fields.invalid("type", "must be text or image_url")),
    }
}

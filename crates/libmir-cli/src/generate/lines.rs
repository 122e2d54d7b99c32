//! Reads a file of prompts. Each line is judged alone.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use libmir_models::text::{self, Chat, Fields, Message, RequestOverrides};
use serde_json::Value;

use crate::file::{self, BYTE_ORDER_MARK};

const MAX_FILE_BYTES: usize = 256 << 20;
/// About a million tokens. A longer text is not worth the time to tokenize.
pub const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_PROMPTS: usize = 1_000_000;
const MAX_NOTED_FIELDS: usize = 16;

pub enum Content {
    Text(String),
    Messages(Vec<Message>),
}

/// What a line asks for.
pub struct Task {
    pub content: Content,
    /// The line's settings: of its conversation, and laid over the flags'.
    pub chat: Chat,
    pub overrides: RequestOverrides,
}

/// What its answer says of a line.
pub struct Label {
    /// In the file.
    pub number: usize,
    pub id: Option<Value>,
}

/// The lines that are not blank.
pub struct Lines {
    pub tasks: Vec<(Label, Result<Task>)>,
    /// The first few fields that some line has and that mean nothing here.
    pub ignored_fields: Vec<String>,
}

pub fn read(path: &Path, flags: &RequestOverrides) -> Result<Lines> {
    let bytes = file::read(path, MAX_FILE_BYTES)?;
    let lines = (1..).zip(bytes.split(|&byte| byte == b'\n').map(trim));
    let lines = lines.filter(|(_, line)| !line.is_empty());
    let fits = lines.clone().nth(MAX_PROMPTS).is_none();
    ensure!(fits, "{} is over the limit of {MAX_PROMPTS} prompts", path.display());

    let mut ignored_fields = Vec::new();
    let mut parse = |line, id: &mut Option<Value>| {
        let mut fields = object(line)?;
        *id = fields.take_value("id");
        let mut task = Task {
            content: take_content(&mut fields)?,
            chat: Chat::new(),
            overrides: flags.clone(),
        };
        task.chat.take_settings(&mut fields)?;
        task.overrides.take_settings(&mut fields)?;
        fields.allow_only("n", &[1.into()])?;
        for (name, _) in fields.into_rest() {
            if ignored_fields.len() < MAX_NOTED_FIELDS && !ignored_fields.contains(&name) {
                ignored_fields.push(name);
            }
        }
        Ok(task)
    };
    let tasks = lines.map(|(number, line)| {
        let mut label = Label { number, id: None };
        let task = parse(line, &mut label.id);
        (label, task)
    });
    Ok(Lines { tasks: tasks.collect(), ignored_fields })
}

/// Files that were joined have a byte-order mark in the middle, so any line may start with one.
fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(line).trim_ascii()
}

fn object(line: &[u8]) -> Result<Fields> {
    let bytes = line.len();
    ensure!(bytes <= MAX_TEXT_BYTES, "the line has {bytes} bytes; the limit is {MAX_TEXT_BYTES}");
    let text = str::from_utf8(line).context("the line is not UTF-8")?;
    let fields = Fields::new("", serde_json::from_str(text).context("the line is not JSON")?);
    fields.ok().context("the line must be a JSON object with `prompt` or `messages`")
}

fn take_content(fields: &mut Fields) -> Result<Content> {
    match (fields.take_value("prompt"), fields.take_value("messages")) {
        (Some(Value::String(text)), None) => Ok(Content::Text(text)),
        (None, Some(Value::Array(messages))) if !messages.is_empty() => {
            let read =
                |(number, json)| message(json).with_context(|| format!("in message {number}"));
            Ok(Content::Messages((1..).zip(messages).map(read).collect::<Result<_>>()?))
        }
        (Some(_), None) => bail!("`prompt` must be a string"),
        (None, Some(_)) => bail!("`messages` must be a list of at least one message"),
        (Some(_), Some(_)) => bail!("the line has both `prompt` and `messages`"),
        (None, None) => bail!("the line has neither `prompt` nor `messages`"),
    }
}

fn message(json: Value) -> Result<Message> {
    let message = Message::from_json(json)?;
    let is_text = |part| matches!(part, &text::Content::Text(_));
    ensure!(message.content.iter().all(is_text), "a part is not text");
    Ok(message)
}

//! Reads a file of prompts. Each line is judged alone.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use libmir_models::text::{self, Message};
use serde_json::{Map, Value};

use crate::file::{self, BYTE_ORDER_MARK};

const MAX_FILE_BYTES: usize = 256 << 20;
/// About a million tokens. A longer line is not worth the time to tokenize.
const MAX_LINE_BYTES: usize = 4 << 20;
const MAX_PROMPTS: usize = 1_000_000;
const MAX_NOTED_FIELDS: usize = 16;

pub enum Content {
    Text(String),
    Messages(Vec<Message>),
}

/// The lines that are not blank.
pub struct Lines {
    /// Each with its number in the file.
    pub contents: Vec<(usize, Result<Content>)>,
    /// The first few fields that some line has and that mean nothing here.
    pub ignored_fields: Vec<String>,
}

pub fn read(path: &Path) -> Result<Lines> {
    let bytes = file::read(path, MAX_FILE_BYTES)?;
    let lines = (1..).zip(bytes.split(|&byte| byte == b'\n').map(trim));
    let lines = lines.filter(|(_, line)| !line.is_empty());
    let fits = lines.clone().nth(MAX_PROMPTS).is_none();
    ensure!(fits, "{} is over the limit of {MAX_PROMPTS} prompts", path.display());

    let mut ignored_fields = Vec::new();
    let mut parse = |line| {
        let mut fields = object(line)?;
        let content = take_content(&mut fields)?;
        for (name, _) in fields {
            if ignored_fields.len() < MAX_NOTED_FIELDS && !ignored_fields.contains(&name) {
                ignored_fields.push(name);
            }
        }
        Ok(content)
    };
    let contents = lines.map(|(number, line)| (number, parse(line))).collect();
    Ok(Lines { contents, ignored_fields })
}

/// Files that were joined have a byte-order mark in the middle, so any line may start with one.
fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(line).trim_ascii()
}

fn object(line: &[u8]) -> Result<Map<String, Value>> {
    let bytes = line.len();
    ensure!(bytes <= MAX_LINE_BYTES, "the line has {bytes} bytes; the limit is {MAX_LINE_BYTES}");
    let text = str::from_utf8(line).context("the line is not UTF-8")?;
    match serde_json::from_str(text).context("the line is not JSON")? {
        Value::Object(fields) => Ok(fields),
        _ => bail!("the line must be a JSON object with `prompt` or `messages`"),
    }
}

fn take_content(fields: &mut Map<String, Value>) -> Result<Content> {
    let mut take = |name| fields.shift_remove(name).filter(|value| !value.is_null());
    match (take("prompt"), take("messages")) {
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

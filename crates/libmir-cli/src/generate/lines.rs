//! Reads a file of prompts. Each line is judged alone.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::file::{self, BYTE_ORDER_MARK};

const MAX_FILE_BYTES: usize = 256 << 20;
/// About a million tokens. A longer line is not worth the time to tokenize.
const MAX_LINE_BYTES: usize = 4 << 20;
const MAX_PROMPTS: usize = 1_000_000;
const MAX_NOTED_FIELDS: usize = 16;

pub enum Content {
    Text(String),
    Messages(Vec<Value>),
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
        (None, Some(Value::Array(mut messages))) if !messages.is_empty() => {
            (1..).zip(&mut messages).try_for_each(|(number, message)| tidy(number, message))?;
            Ok(Content::Messages(messages))
        }
        (Some(_), None) => bail!("`prompt` must be a string"),
        (None, Some(_)) => bail!("`messages` must be a list of at least one message"),
        (Some(_), Some(_)) => bail!("the line has both `prompt` and `messages`"),
        (None, None) => bail!("the line has neither `prompt` nor `messages`"),
    }
}

/// Reads a message as the server does. A template would render what is missing as nothing, and a
/// list as its spelling.
fn tidy(number: usize, message: &mut Value) -> Result<()> {
    ensure!(message["role"].is_string(), "message {number} needs a string as its `role`");
    if message["role"] == "developer" {
        message["role"] = "system".into();
    }
    if let Some(parts) = message["content"].as_array() {
        let texts =
            parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
        let texts: Option<Vec<_>> = texts.collect();
        let texts =
            texts.with_context(|| format!("message {number} has a part that is not text"))?;
        message["content"] = texts.join("\n").into();
    }
    let only_calls_tools = message["content"].is_null() && message["tool_calls"].is_array();
    let has_content = message["content"].is_string() || only_calls_tools;
    ensure!(has_content, "message {number} needs a string as its `content`");
    Ok(())
}

//! The prompt of `/v1/chat/completions`.

use libmir_models::text::Chat;
use serde_json::{Map, Value, json};

use super::images::ImageUrls;
use super::{Fields, check_text_length};
use crate::error::{Error, Result};
use crate::model::Model;

/// Some templates look at every message for each message.
const MAX_MESSAGES: usize = 4096;

/// Takes the last of the fields.
pub fn encode(mut fields: Fields, model: &Model, images: &mut ImageUrls) -> Result<Vec<u32>> {
    let mut chat = Chat::new();
    chat.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let messages: Vec<Value> = fields.require("messages")?;
    fields.finish()?;
    if !(1..=MAX_MESSAGES).contains(&messages.len()) {
        let cause = format!("must have 1 to {MAX_MESSAGES} messages, not {}", messages.len());
        return Err(Error::invalid("messages", cause));
    }
    for (index, value) in messages.into_iter().enumerate() {
        chat.messages.push(message(Fields::at(&format!("messages[{index}]"), value)?, images)?);
    }

    check_text_length("chat_template_kwargs", json!(chat.variables).to_string().len(), model)?;
    check_text_length("messages", chat.messages.iter().map(text_bytes).sum(), model)?;
    model.text.encode_chat(&chat).map_err(|error| Error::invalid("messages", error))
}

/// A message as chat templates take it.
fn message(mut fields: Fields, images: &mut ImageUrls) -> Result<Value> {
    let role = match fields.require::<String>("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        _ => return Err(fields.invalid("role", "must be system, developer, user or assistant")),
    };
    let mut message = Map::new();
    message.insert("role".into(), role.into());
    message.insert("content".into(), content(&mut fields, images)?);
    for name in ["name", "reasoning", "reasoning_content"] {
        message.extend(fields.take::<String>(name)?.map(|text| (name.into(), text.into())));
    }
    // A client may send back a whole message that it got.
    fields.allow_only("tool_calls", &[json!([])])?;
    fields.allow_only("annotations", &[json!([])])?;
    fields.finish().map(|()| message.into())
}

/// Parts without an image become lines of one string, which is all that most templates can read.
fn content(fields: &mut Fields, images: &mut ImageUrls) -> Result<Value> {
    let parts = match fields.require("content")? {
        text @ Value::String(_) => return Ok(text),
        Value::Array(parts) => parts.into_iter().enumerate(),
        _ => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    let path = fields.path("content");
    let parts =
        parts.map(|(index, value)| part(Fields::at(&format!("{path}[{index}]"), value)?, images));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let lines: Option<Vec<_>> = parts.iter().map(|part| part["text"].as_str()).collect();
    Ok(lines.map(|lines| lines.join("\n")).map_or_else(|| parts.into(), Value::String))
}

fn part(mut fields: Fields, images: &mut ImageUrls) -> Result<Value> {
    let part = match fields.require::<String>("type")?.as_str() {
        "text" => json!({"type": "text", "text": fields.require::<String>("text")?}),
        "image_url" => images.take(&mut fields).map(|()| json!({"type": "image"}))?,
        _ => return Err(fields.invalid("type", "must be text or image_url")),
    };
    fields.finish().map(|()| part)
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

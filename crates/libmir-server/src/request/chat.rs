//! The prompt of `/v1/chat/completions`.

use libmir_models::text::Chat;
use libmir_runtime::Prompt;
use serde_json::{Map, Value, json};

use super::{Fields, check_text_length};
use crate::error::{Error, Result};
use crate::model::Model;

/// Some templates look at every message for each message.
const MAX_MESSAGES: usize = 4096;

/// Takes the last of the fields.
pub fn encode(mut fields: Fields, model: &Model) -> Result<Prompt> {
    refuse_missing_features(&mut fields)?;
    let mut chat = Chat::new();
    chat.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let messages: Vec<Value> = fields.require("messages")?;
    fields.finish()?;
    if !(1..=MAX_MESSAGES).contains(&messages.len()) {
        let cause = format!("must have 1 to {MAX_MESSAGES} messages, not {}", messages.len());
        return Err(Error::invalid("messages", cause));
    }
    for (index, value) in messages.into_iter().enumerate() {
        chat.messages.push(message(Fields::at(&format!("messages[{index}]"), value)?)?);
    }

    check_text_length("chat_template_kwargs", json!(chat.variables).to_string().len(), model)?;
    check_text_length("messages", chat.messages.iter().map(text_bytes).sum(), model)?;
    let tokens = model.text.encode_chat(&chat);
    Ok(tokens.map_err(|error| Error::invalid("messages", error))?.into())
}

fn refuse_missing_features(fields: &mut Fields) -> Result<()> {
    // Without tools, these two ask for nothing.
    fields.take_flag("parallel_tool_calls")?;
    fields.allow_only("tool_choice", &[json!("none"), json!("auto")])?;
    fields.allow_only("tools", &[json!([])])?;
    fields.allow_only("response_format", &[json!({"type": "text"})])?;
    fields.allow_only("modalities", &[json!(["text"])])?;
    fields.allow_only("service_tier", &[json!("auto"), json!("default")])?;
    fields.allow_only("store", &[json!(false)])
}

/// A message as chat templates take it.
fn message(mut fields: Fields) -> Result<Value> {
    let role = match fields.require::<String>("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        _ => return Err(fields.invalid("role", "must be system, developer, user or assistant")),
    };
    let mut message = Map::new();
    message.insert("role".into(), role.into());
    message.insert("content".into(), content(&mut fields)?);
    for name in ["name", "reasoning", "reasoning_content"] {
        message.extend(fields.take::<String>(name)?.map(|text| (name.into(), text.into())));
    }
    // A client may send back a whole message that it got.
    fields.allow_only("tool_calls", &[json!([])])?;
    fields.allow_only("annotations", &[json!([])])?;
    fields.finish().map(|()| message.into())
}

/// Parts become lines of one string, which is all that most templates can read.
fn content(fields: &mut Fields) -> Result<Value> {
    let parts = match fields.require("content")? {
        text @ Value::String(_) => return Ok(text),
        Value::Array(parts) => parts.into_iter().enumerate(),
        _ => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    let path = fields.path("content");
    let lines = parts.map(|(index, value)| part(Fields::at(&format!("{path}[{index}]"), value)?));
    Ok(lines.collect::<Result<Vec<_>>>()?.join("\n").into())
}

fn part(mut fields: Fields) -> Result<String> {
    let text = match fields.require::<String>("type")?.as_str() {
        "text" => fields.require("text")?,
        "image_url" => return Err(fields.invalid("image_url", "this server takes no images")),
        _ => return Err(fields.invalid("type", "must be text or image_url")),
    };
    fields.finish().map(|()| text)
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

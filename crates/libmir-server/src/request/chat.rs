//! The prompt of `/v1/chat/completions`.

use std::mem::take;

use libmir_models::text::{Chat, Content, Message, Role};
use serde_json::{Value, json};

use super::fields::Fields;
use super::images::ImageUrls;
use super::source::Source;
use crate::error::{Error, Result};
use crate::model::Model;

/// Some templates look at every message for each message.
const MAX_MESSAGES: usize = 4096;

/// A template's work on a message or a part, in bytes of text that take as long to tokenize.
const ITEM_SIZE: usize = 128;

/// Takes the last of the fields.
pub fn read(mut fields: Fields, model: &Model, images: &mut ImageUrls) -> Result<Source> {
    let mut chat = Box::new(Chat::new());
    chat.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let messages: Vec<Value> = fields.require("messages")?;
    fields.finish()?;
    if !(1..=MAX_MESSAGES).contains(&messages.len()) {
        let cause = format!("must have 1 to {MAX_MESSAGES} messages, not {}", messages.len());
        return Err(Error::invalid("messages", cause));
    }
    let mut items = 0;
    for (index, value) in messages.into_iter().enumerate() {
        let message = message(&format!("messages[{index}]"), value, images)?;
        items += message.content.len().max(1);
        chat.push(message);
    }

    let variables = json!(chat.variables).to_string().len();
    let text = chat.messages.iter().map(text_bytes).sum();
    model.check_text_length("chat_template_kwargs", variables)?;
    model.check_text_length("messages", text)?;
    // A template may write a variable for each message, as it does `eos_token`.
    let written = (variables * chat.messages.len()).min(model.max_text_bytes());
    chat.max_bytes = Some(model.max_text_bytes());
    Ok(Source::Chat { chat, size: text + written + items * ITEM_SIZE })
}

/// Refuses what the server does not support, and takes out the images.
fn message(path: &str, value: Value, images: &mut ImageUrls) -> Result<Message> {
    let mut message = Message::from_json(value).map_err(|error| Error::of_text(path, error))?;
    let mut others = Fields::left(path, take(&mut message.others));
    if !matches!(message.role, Role::System | Role::User | Role::Assistant) {
        return Err(others.invalid("role", "must be system, developer, user or assistant"));
    }
    if !message.tool_calls.is_empty() {
        return Err(others.unsupported("tool_calls", "is not supported, except as []"));
    }
    // A client may send back a whole message that it got.
    others.allow_only("annotations", &[json!([])])?;
    others.finish()?;
    for (index, part) in message.content.iter_mut().enumerate() {
        if let Content::Image(part) = part {
            images.take(Fields::at(&format!("{path}.content[{index}]"), part.take())?)?;
        }
    }
    Ok(message)
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

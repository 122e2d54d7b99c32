//! The request of `/v1/chat/completions`.

use std::mem::take;

use libmir_models::text::{Content, Fields, Message, RequestOverrides, Role};
use serde_json::json;

use super::conversation::Conversation;
use super::format::MAX_TOP_TOKENS;
use super::source::Source;
use crate::error::{Error, Result};
use crate::model::Model;

pub fn read(
    fields: &mut Fields,
    model: &Model,
    overrides: &mut RequestOverrides,
) -> Result<Source> {
    refuse_missing_features(fields)?;
    let top = fields.take_count("top_logprobs", 0..=MAX_TOP_TOKENS)?.unwrap_or(0);
    overrides.log_probabilities = match fields.take_flag("logprobs")? {
        false if top > 0 => {
            return Err(Error::invalid("top_logprobs", "needs `logprobs` to be true"));
        }
        are_wanted => are_wanted.then_some(top),
    };
    let mut conversation = Conversation::new(model, "messages");
    conversation.chat.reasoning_effort = fields.take_object("reasoning")?.take("effort")?;
    conversation.chat.take_settings(fields)?;
    if let Some(documents) = fields.take_value("documents") {
        conversation.chat.variables.insert("documents".into(), documents);
    }
    if !fields.has("messages") {
        return Err(Error::invalid("messages", "is missing"));
    }
    for fields in fields.take_objects("messages")? {
        let message = message(fields, model, &mut conversation)?;
        conversation.push(message)?;
    }
    conversation.finish()
}

fn refuse_missing_features(fields: &mut Fields) -> Result<()> {
    fields.allow_only("functions", &[json!([])])?;
    fields.allow_only("function_call", &[json!("none"), json!("auto")])?;
    fields.allow_only("modalities", &[json!(["text"])])?;
    fields.allow_only("echo", &[json!(false)])?;
    fields.allow_only("add_special_tokens", &[json!(false)])?;
    let mut missing = ["audio", "web_search_options", "chat_template"].into_iter();
    Ok(missing.try_for_each(|name| fields.allow_only(name, &[]))?)
}

/// Takes out the images, and all that no template should see.
fn message(mut fields: Fields, model: &Model, conversation: &mut Conversation) -> Result<Message> {
    ["audio", "function_call"].iter().try_for_each(|name| fields.allow_only(name, &[]))?;
    // A client may send back a whole message that it got.
    ["annotations", "refusal", "parsed", "cache_control"]
        .iter()
        .for_each(|name| drop(fields.take_value(name)));
    let [role, content] = ["role", "content"].map(|name| fields.path(name));
    let mut message = Message::read(fields)?;
    if matches!(message.role, Role::Other(_)) {
        return Err(Error::invalid(&role, "must be system, developer, user, assistant or tool"));
    }
    model.unknown_fields.note(take(&mut message.others).keys());
    for (index, part) in message.content.iter_mut().enumerate() {
        if let Content::Image(part) = part {
            let mut part = Fields::new(&format!("{content}[{index}]"), part.take())?;
            conversation.detailed_image(part.take_object("image_url")?, "url")?;
        }
    }
    Ok(message)
}

//! The request of Anthropic's `/v1/messages`.

use libmir_models::text::{
    Call, Chat, Content, Effort, Fields, Message, RequestOverrides, Role, ToolChoice,
};
use serde_json::json;

use super::conversation::Conversation;
use super::source::Source;
use crate::error::Result;
use crate::model::Model;

/// A line that starts so differs in each request, and would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

pub fn read(
    fields: &mut Fields,
    model: &Model,
    overrides: &mut RequestOverrides,
) -> Result<Source> {
    fields.allow_only("mcp_servers", &[json!([])])?;
    overrides.take_stop_strings(fields, "stop_sequences")?;
    let mut output = fields.take_object("output_config")?;
    overrides.take_format(fields, "output_format")?;
    overrides.take_format(&mut output, "format")?;

    let mut conversation = Conversation::new(model, "messages");
    conversation.chat.reasoning_effort = output.take("effort")?;
    take_thinking(fields.take_object("thinking")?, &mut conversation.chat)?;
    take_tools(fields, &mut conversation.chat)?;
    if let Some(blocks) = fields.take_parts("system")? {
        push(Role::System, blocks, &mut conversation)?;
    }
    for mut message in fields.take_objects("messages")? {
        let role = Conversation::role(&mut message)?;
        let blocks = message
            .take_parts("content")?
            .ok_or_else(|| message.invalid("content", "is missing"))?;
        push(role, blocks, &mut conversation)?;
    }
    // The model goes on with a last message of its own.
    let chat = &mut conversation.chat;
    let is_open =
        |last: &serde_json::Value| last["role"] == "assistant" && last["tool_calls"].is_null();
    chat.continue_final_message = chat.messages.last().is_some_and(is_open);
    chat.take_template_settings(fields)?;
    conversation.finish()
}

fn take_thinking(mut thinking: Fields, chat: &mut Chat) -> Result<()> {
    chat.reasoning_effort = match thinking.take::<String>("type")?.as_deref() {
        None => chat.reasoning_effort,
        Some("enabled" | "adaptive") => chat.reasoning_effort.or(Some(Effort::Medium)),
        Some("disabled") => Some(Effort::None),
        Some(_) => {
            return Err(thinking.invalid("type", "must be enabled, adaptive or disabled").into());
        }
    };
    Ok(())
}

fn take_tools(fields: &mut Fields, chat: &mut Chat) -> Result<()> {
    for mut tool in fields.take_objects("tools")? {
        tool.allow_only("type", &[json!("custom")])?;
        chat.add_function(tool, "input_schema")?;
    }
    let mut choice = fields.take_object("tool_choice")?;
    chat.parallel_calls = !choice.take_flag("disable_parallel_tool_use")?;
    chat.tool_choice = match choice.take::<String>("type")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.require("name")?),
        Some(_) => return Err(choice.invalid("type", "must be auto, any, tool or none").into()),
    };
    Ok(())
}

/// The results of tools become messages of their own, ahead of the rest.
fn push(role: Role, blocks: Vec<Fields>, conversation: &mut Conversation) -> Result<()> {
    let (mut message, mut others, mut has_results) = (Message::empty(role), Vec::new(), false);
    for mut block in blocks {
        match block.require::<String>("type")?.as_str() {
            "tool_result" => {
                let result = result(block, conversation)?;
                conversation.push(result)?;
                has_results = true;
            }
            "tool_use" => {
                let [id, name] = ["id", "name"].map(|name| block.require::<String>(name));
                message.tool_calls.push(Call::new(id?, name?, block.take_value("input")));
            }
            "thinking" => {
                *message.reasoning.get_or_insert_default() +=
                    &block.require::<String>("thinking")?
            }
            "redacted_thinking" => {}
            kind => others.push((kind.to_owned(), block)),
        }
    }
    for (kind, block) in others {
        message.content.push(content(&kind, block, conversation)?);
    }
    if message.role == Role::System {
        message.content.retain_mut(drop_billing_header);
    }
    let is_void = message.content.is_empty() && (has_results || message.role == Role::System);
    if is_void { Ok(()) } else { conversation.push(message) }
}

fn result(mut block: Fields, conversation: &mut Conversation) -> Result<Message> {
    let mut result = Message::empty(Role::Tool);
    result.tool_call_id = Some(block.require("tool_use_id")?);
    // No template has a place for the flag.
    result.content.extend(block.take_flag("is_error")?.then(|| Content::Text("Error:".into())));
    for mut part in block.take_parts("content")?.unwrap_or_default() {
        result.content.push(content(&part.require::<String>("type")?, part, conversation)?);
    }
    Ok(result)
}

fn content(kind: &str, mut block: Fields, conversation: &mut Conversation) -> Result<Content> {
    let mut source = block.take_object("source")?;
    match (kind, source.take::<String>("type")?.as_deref()) {
        ("text", _) => Ok(Content::Text(block.require("text")?)),
        ("document", Some("text")) => Ok(Content::Text(source.require("data")?)),
        ("image", Some("base64")) => {
            let url = format!("data:;base64,{}", source.require::<String>("data")?);
            conversation.image(source.path("data"), url)
        }
        ("image", _) => conversation.image(source.path("url"), source.require("url")?),
        _ => Err(block
            .unsupported("type", "must be text, image, thinking, tool_use or tool_result")
            .into()),
    }
}

/// Says whether anything is left of the part.
fn drop_billing_header(part: &mut Content) -> bool {
    let Content::Text(text) = part else { return true };
    if text.starts_with(BILLING_HEADER) {
        text.drain(..text.find('\n').map_or(text.len(), |end| end + 1));
    }
    !text.is_empty()
}

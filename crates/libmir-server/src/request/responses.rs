//! The request of `/v1/responses`. Nothing is stored, so each brings its whole conversation.

use libmir_models::text::{
    Call, Chat, Content, Fields, MAX_TOOLS, Message, RequestOverrides, Role,
};
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::format::{Format, OfferedTool};
use super::source::Source;
use crate::error::{Error, Result};
use crate::model::Model;

struct Reader<'a> {
    conversation: Conversation<'a>,
    tools: Vec<OfferedTool>,
    /// The model's items so far, which make one message.
    turn: Option<Message>,
}

pub fn read(
    fields: &mut Fields,
    model: &Model,
    format: &mut Format,
    overrides: &mut RequestOverrides,
) -> Result<Source> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if fields.has(name) {
            return Err(fields
                .unsupported(name, "is not supported: send the whole conversation as input")
                .into());
        }
    }
    fields.allow_only("background", &[json!(false)])?;
    fields.allow_only("top_logprobs", &[json!(0)])?;
    let defaults = json!({
        "instructions": null, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        "temperature": null, "top_p": null, "max_output_tokens": null, "text": {"format": {"type": "text"}},
    });
    let repeat = |(name, default): (&String, &Value)| {
        (name.clone(), fields.get(name).unwrap_or(default).clone())
    };
    format.repeated = defaults.as_object().into_iter().flatten().map(repeat).collect();
    overrides.take_max_tokens(fields, "max_output_tokens")?;
    overrides.take_format(&mut fields.take_object("text")?, "format")?;

    let mut reader =
        Reader { conversation: Conversation::new(model, "input"), tools: Vec::new(), turn: None };
    reader.take_tools(fields, None)?;
    if let Some(instructions) =
        fields.take::<String>("instructions")?.filter(|text| !text.is_empty())
    {
        reader.push(Message::new(Role::System, instructions))?;
    }
    match fields.get("input") {
        None => return Err(Error::invalid("input", "is missing")),
        Some(Value::String(_)) => {
            reader.push(Message::new(Role::User, fields.require::<String>("input")?))?
        }
        Some(_) => {
            fields.take_objects("input")?.into_iter().try_for_each(|item| reader.read_item(item))?
        }
    }
    reader.end_turn()?;
    let chat = &mut reader.conversation.chat;
    chat.reasoning_effort = fields.take_object("reasoning")?.take("effort")?;
    chat.take_tool_choice(fields)?;
    chat.take_template_settings(fields)?;
    format.tools = reader.tools;
    reader.conversation.finish()
}

impl Reader<'_> {
    /// Those that run at OpenAI, such as `web_search`, are left out: a refusal would stop an agent.
    fn take_tools(&mut self, fields: &mut Fields, namespace: Option<&str>) -> Result<()> {
        for mut tool in fields.take_objects("tools")? {
            let is_custom = match tool.require::<String>("type")?.as_str() {
                "function" => false,
                "custom" => true,
                "namespace" => {
                    let name: String = tool.require("name")?;
                    self.take_tools(&mut tool, Some(&name))?;
                    continue;
                }
                _ => continue,
            };
            // This cannot wait for the chat's check, since each is compared with those before it.
            if self.tools.len() == MAX_TOOLS {
                return Err(Error::invalid("tools", format!("may list at most {MAX_TOOLS} tools")));
            }
            let (name, namespace): (String, _) =
                (tool.require("name")?, namespace.map(String::from));
            let flat_name = match self.tools.iter().find(|other| other.flat_name == name) {
                Some(other) if other.namespace == namespace => continue,
                Some(_) => format!("{}__{name}", namespace.as_deref().unwrap_or_default()),
                None => name.clone(),
            };
            add_tool(&mut self.conversation.chat, &flat_name, tool, is_custom)?;
            self.tools.push(OfferedTool { flat_name, name, namespace, is_custom });
        }
        Ok(())
    }

    fn read_item(&mut self, mut item: Fields) -> Result<()> {
        match item.take::<String>("type")?.as_deref().unwrap_or("message") {
            "message" => {
                let mut message = Message::empty(Conversation::role(&mut item)?);
                message.content = self.content(&mut item, "content")?;
                match message.role {
                    Role::Assistant => self.turn().content.extend(message.content),
                    _ => self.push(message)?,
                }
            }
            "reasoning" => {
                let [content, summary] = ["content", "summary"].map(|name| item.take_objects(name));
                let parts = Some(content?).filter(|parts| !parts.is_empty()).unwrap_or(summary?);
                for mut part in parts {
                    *self.turn().reasoning.get_or_insert_default() +=
                        &part.require::<String>("text")?;
                }
            }
            "function_call" => self.read_call(item.take_value("arguments").into(), item)?,
            "custom_tool_call" => {
                self.read_call(json!({"input": item.require::<String>("input")?}), item)?
            }
            "function_call_output" | "custom_tool_call_output" => {
                let mut result = Message::empty(Role::Tool);
                result.tool_call_id = Some(item.require("call_id")?);
                result.content = self.content(&mut item, "output")?;
                self.push(result)?;
            }
            "additional_tools" => self.take_tools(&mut item, None)?,
            _ => {
                return Err(item
                    .unsupported(
                        "type",
                        "must be that of a message, reasoning, a call or its output",
                    )
                    .into());
            }
        }
        Ok(())
    }

    fn read_call(&mut self, arguments: Value, mut item: Fields) -> Result<()> {
        let (name, namespace): (String, _) = (item.require("name")?, item.take("namespace")?);
        let tool = self.tools.iter().find(|tool| tool.name == name && tool.namespace == namespace);
        let name = tool.map_or(name, |tool| tool.flat_name.clone());
        let call = Call::new(item.require::<String>("call_id")?, name, arguments);
        self.turn().tool_calls.push(call);
        Ok(())
    }

    fn content(&mut self, item: &mut Fields, name: &str) -> Result<Vec<Content>> {
        let parts = item.take_parts(name)?.ok_or_else(|| item.invalid(name, "is missing"))?;
        let content = |mut part: Fields| match part.require::<String>("type")?.as_str() {
            "text" | "input_text" | "output_text" => Ok(Content::Text(part.require("text")?)),
            "refusal" => Ok(Content::Text(part.require("refusal")?)),
            "input_image" => self.conversation.detailed_image(part, "image_url"),
            _ => Err(part
                .unsupported("type", "must be input_text, output_text or input_image")
                .into()),
        };
        parts.into_iter().map(content).collect()
    }

    fn turn(&mut self) -> &mut Message {
        self.turn.get_or_insert_with(|| Message::empty(Role::Assistant))
    }

    fn end_turn(&mut self) -> Result<()> {
        self.turn.take().map_or(Ok(()), |turn| self.conversation.push(turn))
    }

    fn push(&mut self, message: Message) -> Result<()> {
        self.end_turn()?;
        self.conversation.push(message)
    }
}

fn add_tool(chat: &mut Chat, name: &str, mut tool: Fields, is_custom: bool) -> Result<()> {
    let description: String = tool.take("description")?.unwrap_or_default();
    let parameters = if is_custom {
        let grammar: Option<String> = tool.take_object("format")?.take("definition")?;
        let hint = grammar
            .map_or("The whole input.".into(), |text| format!("Text of this grammar:\n{text}"));
        json!({"type": "object", "properties": {"input": {"type": "string", "description": hint}}, "required": ["input"]})
    } else {
        tool.take_value("parameters").into()
    };
    chat.add_tool(name, &description, parameters, tool.take_flag("strict")?);
    Ok(())
}

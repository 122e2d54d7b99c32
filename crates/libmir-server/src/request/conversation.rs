//! The one form into which each chat API's messages are read.

use std::mem::take;

use libmir_models::text::{Chat, Content, Fields, Message, Role};
use serde_json::{Value, json};

use super::images::ImageUrl;
use super::source::Source;
use crate::error::{Error, Result};
use crate::model::Model;

/// Some templates look at every message for each message.
const MAX_MESSAGES: usize = 4096;
/// In one message. Each of their results looks for its own among them.
const MAX_CALLS: usize = 256;
const MAX_IMAGES: usize = 32;

/// A template's work on a message or a part, in bytes of text that take as long to tokenize.
const ITEM_SIZE: usize = 128;

pub struct Conversation<'a> {
    pub chat: Box<Chat>,
    model: &'a Model,
    /// The one that holds the messages.
    field: &'static str,
    images: Vec<ImageUrl>,
    /// Those of the latest results of tools. Few templates show them there, so they follow as the user's.
    result_images: usize,
    items: usize,
}

impl<'a> Conversation<'a> {
    pub fn new(model: &'a Model, field: &'static str) -> Self {
        Self { chat: Box::default(), model, field, images: Vec::new(), result_images: 0, items: 0 }
    }

    /// Takes the `role` of a message that has no other.
    pub fn role(fields: &mut Fields) -> Result<Role> {
        match fields.require::<String>("role")?.as_str().into() {
            role @ (Role::System | Role::User | Role::Assistant) => Ok(role),
            _ => Err(fields.invalid("role", "must be system, developer, user or assistant").into()),
        }
    }

    /// The place of the next image, whose URL is in the field at `path`. None is decoded yet.
    pub fn image(&mut self, path: String, url: String) -> Result<Content> {
        let processor = self.model.images.clone();
        let processor =
            processor.ok_or_else(|| Error::invalid(&path, "this model takes no images"))?;
        if self.images.len() == MAX_IMAGES {
            return Err(Error::invalid(&path, format!("a chat may have {MAX_IMAGES} images")));
        }
        self.images.push(ImageUrl::new(processor, path, url));
        Ok(Content::Image(Value::Null))
    }

    /// The same for one of OpenAI's, with its URL under `name`.
    pub fn detailed_image(&mut self, mut fields: Fields, name: &str) -> Result<Content> {
        fields.allow_only("detail", &[json!("auto"), json!("high"), json!("original")])?;
        self.image(fields.path(name), fields.require(name)?)
    }

    pub fn push(&mut self, mut message: Message) -> Result<()> {
        if self.chat.messages.len() >= MAX_MESSAGES {
            return Err(self.wrong_count());
        }
        if message.tool_calls.len() > MAX_CALLS {
            return Err(Error::invalid(
                self.field,
                format!("a message may have {MAX_CALLS} calls"),
            ));
        }
        self.items += message.content.len().max(1) + message.tool_calls.len();
        if message.role == Role::Tool {
            let images = message.content.extract_if(.., |part| matches!(part, Content::Image(_)));
            self.result_images += images.count();
        } else {
            self.show_result_images();
        }
        self.chat.push(message);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Source> {
        self.show_result_images();
        if self.chat.messages.is_empty() {
            return Err(self.wrong_count());
        }
        let Self { mut chat, model, field, images, items, .. } = self;
        let [variables, tools] =
            [json!(chat.variables), json!(chat.tools)].map(|it| it.to_string().len());
        let text = chat.messages.iter().map(text_bytes).sum();
        model.check_text_length("chat_template_kwargs", variables)?;
        model.check_text_length("tools", tools)?;
        model.check_text_length(field, text)?;
        // A template may write a variable for each message, as it does `eos_token`.
        let written = (variables * chat.messages.len()).min(model.max_text_bytes());
        chat.max_bytes = Some(model.max_text_bytes());
        Ok(Source::Chat {
            chat,
            size: text + tools + written + items * ITEM_SIZE,
            tool_bytes: tools,
            images,
        })
    }

    fn show_result_images(&mut self) {
        if let count @ 1.. = take(&mut self.result_images) {
            self.chat.push(Message::empty(Role::User).with_images(count));
        }
    }

    fn wrong_count(&self) -> Error {
        Error::invalid(self.field, format!("must have 1 to {MAX_MESSAGES} messages"))
    }
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

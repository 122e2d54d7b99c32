//! The requests that only want a prompt's tokens.

use libmir_models::text::{Fields, RequestOverrides};

use super::source::Source;
use super::{chat, messages, text};
use crate::error::Result;
use crate::model::Model;

/// That of `/tokenize`: a `prompt`, or the `messages` of a chat completion.
pub fn read_tokenized(mut fields: Fields, model: &Model) -> Result<Source> {
    if fields.has("messages") {
        return chat::read(&mut fields, model, &mut RequestOverrides::new());
    }
    Ok(text::sources(&mut fields, "prompt", model, 1)?.swap_remove(0))
}

/// That of `/v1/messages/count_tokens`.
pub fn read_counted(mut fields: Fields, model: &Model) -> Result<Source> {
    messages::read(&mut fields, model, &mut RequestOverrides::new())
}

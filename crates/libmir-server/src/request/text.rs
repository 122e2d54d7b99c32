//! The prompts of `/v1/completions`.

use serde::Deserialize;

use super::fields::Fields;
use super::source::Source;
use crate::error::{Error, Result};
use crate::model::Model;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

/// Takes the last of the fields.
pub fn read(mut fields: Fields, model: &Model, max_prompts: usize) -> Result<Vec<Source>> {
    let prompts = match fields.require("prompt")? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    fields.finish()?;
    if prompts.len() > max_prompts {
        let cause =
            format!("has {} prompts; with this `n` the limit is {max_prompts}", prompts.len());
        return Err(Error::invalid("prompt", cause));
    }
    let source = |prompt| match prompt {
        Prompt::Tokens(tokens) => Ok(Source::Tokens(tokens)),
        Prompt::Text(text) => {
            model.check_text_length("prompt", text.len()).map(|()| Source::Text(text))
        }
    };
    prompts.into_iter().map(source).collect()
}

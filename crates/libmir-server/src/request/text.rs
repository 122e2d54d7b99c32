//! The prompts of `/v1/completions`.

use serde::Deserialize;

use super::{Fields, check_text_length};
use crate::error::{Error, Result};
use crate::model::Model;

#[derive(Deserialize)]
#[serde(untagged)]
enum Source {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, a list of token ids, or a list of either")]
enum Sources {
    One(Source),
    Many(Vec<Source>),
}

/// Takes the last of the fields.
pub fn encode(mut fields: Fields, model: &Model, max_prompts: usize) -> Result<Vec<Vec<u32>>> {
    let sources = match fields.require("prompt")? {
        Sources::One(source) => vec![source],
        Sources::Many(sources) => sources,
    };
    fields.finish()?;
    if sources.len() > max_prompts {
        let cause =
            format!("has {} prompts; with this `n` the limit is {max_prompts}", sources.len());
        return Err(Error::invalid("prompt", cause));
    }
    sources.into_iter().map(|source| tokens(source, model)).collect()
}

fn tokens(source: Source, model: &Model) -> Result<Vec<u32>> {
    match source {
        Source::Tokens(tokens) => Ok(tokens),
        Source::Text(text) => {
            check_text_length("prompt", text.len(), model)?;
            model.text.tokenizer().encode(&text).map_err(|error| Error::invalid("prompt", error))
        }
    }
}

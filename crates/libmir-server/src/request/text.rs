//! The prompts of `/v1/completions`.

use libmir_models::text::{Fields, RequestOverrides};
use serde::Deserialize;
use serde_json::json;

use super::format::{Format, MAX_TOP_TOKENS};
use super::source::Source;
use crate::error::{Error, Result};
use crate::model::Model;

/// OpenAI's default. A chat has none.
const DEFAULT_TOKENS: usize = 16;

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

pub fn read(
    fields: &mut Fields,
    model: &Model,
    max_prompts: usize,
    format: &mut Format,
    overrides: &mut RequestOverrides,
) -> Result<Vec<Source>> {
    fields.allow_only("suffix", &[json!("")])?;
    fields.allow_only("tools", &[json!([])])?;
    format.echoes_prompt = fields.take_flag("echo")?;
    (overrides.default_max_tokens, overrides.is_raw) = (Some(DEFAULT_TOKENS), true);
    overrides.log_probabilities = fields.take_count("logprobs", 0..=MAX_TOP_TOKENS)?;
    overrides.prompt_log_probabilities =
        overrides.log_probabilities.filter(|_| format.echoes_prompt);
    sources(fields, "prompt", model, max_prompts)
}

/// Takes the prompts in the field `name`.
pub fn sources(
    fields: &mut Fields,
    name: &str,
    model: &Model,
    max_prompts: usize,
) -> Result<Vec<Source>> {
    let adds_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
    let prompts = match fields.require(name)? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    if prompts.len() > max_prompts {
        let cause = format!("has {} prompts, but the limit is {max_prompts}", prompts.len());
        return Err(Error::invalid(name, cause));
    }
    let source = |prompt| match prompt {
        Prompt::Tokens(tokens) => Ok(Source::Tokens(tokens)),
        Prompt::Text(text) => {
            model.check_text_length(name, text.len()).map(|()| Source::Text { text, adds_tokens })
        }
    };
    prompts.into_iter().map(source).collect()
}

//! Turns a body into jobs for the engine. It tokenizes, so it runs on a thread that may block.

mod chat;
mod fields;
mod images;
mod json;
mod settings;
mod text;

use libmir_models::text::Splitter;
use libmir_runtime::Prompt;

use self::fields::Fields;
use self::settings::Settings;
use crate::engine::Job;
use crate::error::{Error, Result};
use crate::model::Model;

/// The most answers of one request, over all its prompts.
const MAX_ANSWERS: usize = 128;

/// Text has about four bytes to a token. One with more than this is not worth tokenizing.
const MAX_BYTES_PER_TOKEN: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Text,
}

impl Endpoint {
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Text => "prompt",
        }
    }
}

/// How the client wants its answers.
#[derive(Clone, Copy)]
pub struct Format {
    pub endpoint: Endpoint,
    pub is_streamed: bool,
    pub streams_usage: bool,
    pub has_log_probabilities: bool,
    pub answers_per_prompt: usize,
    pub answers: usize,
}

/// `capacity` is the number of answers that an empty queue holds.
pub fn parse(
    endpoint: Endpoint,
    body: &[u8],
    model: &Model,
    capacity: usize,
) -> Result<(Vec<Job>, Format)> {
    let mut fields = Fields::root(json::parse(body)?)?;
    if let Some(name) = fields.take::<String>("model")? {
        model.check_name(&name)?;
    }
    let max_answers = MAX_ANSWERS.min(capacity);
    let settings = Settings::take(&mut fields, endpoint, max_answers)?;
    let prompts = match endpoint {
        Endpoint::Chat => vec![chat::encode(fields, model)?],
        Endpoint::Text => text::encode(fields, model, max_answers / settings.answers)?,
    };
    let format = Format {
        endpoint,
        is_streamed: settings.is_streamed,
        streams_usage: settings.streams_usage,
        has_log_probabilities: settings.log_probabilities.is_some(),
        answers_per_prompt: settings.answers,
        answers: settings.answers * prompts.len(),
    };
    let jobs = prompts.into_iter().map(|prompt| job(prompt, endpoint, &settings, model));
    Ok((jobs.collect::<Result<_>>()?, format))
}

fn job(prompt: Prompt, endpoint: Endpoint, settings: &Settings, model: &Model) -> Result<Job> {
    let (tokens, tokenizer) = (&prompt.tokens, model.text.tokenizer());
    let checked = model.limits.check_tokens(tokens);
    checked.map_err(|error| Error::refused(endpoint.prompt_field(), &error))?;
    let splitter = match endpoint {
        Endpoint::Chat => tokenizer.splitter(tokens),
        Endpoint::Text => tokenizer.detokenizer(tokens).map(Splitter::from),
    };
    let splitter = splitter.map_err(Error::internal)?;
    let mut job = Job::new(prompt);
    for index in 0..settings.answers {
        job.add(settings.options(index, &model.text)?, splitter.clone().into_decoder());
    }
    Ok(job)
}

/// Refuses text that is far too long for the context, before it is tokenized.
fn check_text_length(field: &str, bytes: usize, model: &Model) -> Result<()> {
    let context = model.limits.max_context;
    let limit = context.saturating_mul(MAX_BYTES_PER_TOKEN);
    if bytes <= limit {
        return Ok(());
    }
    let cause = format!("{bytes} bytes are over the limit of {limit} for a context of {context}");
    Err(Error::too_long(field, cause))
}

//! Turns a body into jobs for the engine. It tokenizes, so it runs on a thread that may block.

mod chat;
mod fields;
mod images;
mod json;
mod settings;
mod text;

use libmir_models::Image;
use libmir_models::text::Splitter;
use libmir_runtime::Prompt;

use self::fields::Fields;
use self::images::{ImageUrl, ImageUrls};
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

/// A request whose images are yet to be read.
pub struct Request {
    pub format: Format,
    pub image_urls: Vec<ImageUrl>,
    settings: Settings,
    /// With one placeholder for each image.
    prompts: Vec<Vec<u32>>,
}

impl Request {
    /// `capacity` is the number of answers that an empty queue holds.
    pub fn parse(endpoint: Endpoint, body: &[u8], model: &Model, capacity: usize) -> Result<Self> {
        let mut fields = Fields::root(json::parse(body)?)?;
        if let Some(name) = fields.take::<String>("model")? {
            model.check_name(&name)?;
        }
        let max_answers = MAX_ANSWERS.min(capacity);
        let settings = Settings::take(&mut fields, endpoint, max_answers)?;
        let mut images = ImageUrls::new(model.images.as_ref());
        let prompts = match endpoint {
            Endpoint::Chat => vec![chat::encode(fields, model, &mut images)?],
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
        Ok(Self { format, image_urls: images.urls, settings, prompts })
    }

    /// Puts the images in the places that the template has marked.
    pub fn into_jobs(self, images: &[Image], model: &Model) -> Result<Vec<Job>> {
        let endpoint = self.format.endpoint;
        let processor = model.images.as_ref().filter(|_| endpoint == Endpoint::Chat);
        let jobs = self.prompts.into_iter().map(|tokens| {
            let prompt = match processor {
                Some(processor) => processor.prompt(&tokens, images),
                None => Ok(tokens.into()),
            };
            let prompt = prompt.map_err(|error| Error::invalid("messages", error))?;
            job(prompt, endpoint, &self.settings, model)
        });
        jobs.collect()
    }
}

/// Refuses a chat as soon as the images that have been read fill the context.
pub fn check_images(images: &[Image], model: &Model) -> Result<()> {
    let (count, context) = (images.len(), model.limits.max_context);
    let tokens: usize = images.iter().map(Image::tokens).sum();
    if tokens <= context {
        return Ok(());
    }
    let cause =
        format!("the first {count} images take {tokens} tokens, over the context of {context}");
    Err(Error::too_long("messages", cause))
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

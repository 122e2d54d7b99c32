//! A whole request.

use serde_json::Value;

use super::fields::Fields;
use super::format::{Endpoint, Format};
use super::images::{ImageUrl, ImageUrls};
use super::settings::Settings;
use super::source::Source;
use super::{chat, scope, text};
use crate::error::Result;
use crate::model::Model;
use crate::options::CacheSharing;

/// The most answers of one request, over all its prompts.
const MAX_ANSWERS: usize = 128;

pub struct Request {
    pub format: Format,
    pub settings: Settings,
    pub sources: Vec<Source>,
    /// Only a chat has any, and it has one source.
    pub image_urls: Vec<ImageUrl>,
}

impl Request {
    /// `capacity` is the number of answers that an empty queue holds.
    pub fn parse(
        endpoint: Endpoint,
        body: Value,
        (credential, sharing): (Value, CacheSharing),
        model: &Model,
        capacity: usize,
    ) -> Result<Self> {
        let mut fields = Fields::root(body)?;
        if let Some(name) = fields.take::<String>("model")? {
            model.check_name(&name)?;
        }
        let max_answers = MAX_ANSWERS.min(capacity);
        let cache_scope = scope::take(&mut fields, credential, sharing);
        let settings = Settings::take(&mut fields, endpoint, max_answers, cache_scope)?;
        let mut images = ImageUrls::new(model.images.as_ref());
        let sources = match endpoint {
            Endpoint::Chat => vec![chat::read(fields, model, &mut images)?],
            Endpoint::Text => text::read(fields, model, max_answers / settings.answers)?,
        };
        let format = Format {
            endpoint,
            is_streamed: settings.is_streamed,
            streams_usage: settings.streams_usage,
            top_tokens: settings.top_tokens(),
            answers_per_prompt: settings.answers,
            answers: settings.answers * sources.len(),
            least_tokens: settings.least_tokens().min(model.limits.max_context),
        };
        Ok(Self { format, settings, sources, image_urls: images.urls })
    }
}

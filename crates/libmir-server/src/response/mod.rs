//! Turns the engine's updates into a response, whole or streamed.

mod choice;
mod scores;
mod stream;

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use libmir_runtime::{Event, Usage, Uuid};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use self::choice::{Choice, Draft};
use crate::engine::{Update, Updates};
use crate::error::{Error, Result};
use crate::model::{Model, unix_time};
use crate::request::{Endpoint, Format};

pub async fn respond(model: Arc<Model>, format: Format, mut updates: Updates) -> Result<Response> {
    let mut reply = Reply::new(model, format);
    if format.is_streamed {
        return Ok(stream::respond(reply, updates));
    }
    while !updates.are_over() {
        updates.next().await?.into_iter().try_for_each(|update| reply.add(update))?;
    }
    // Long answers with log-probabilities take a while to spell out.
    spawn_blocking(move || reply.whole()).await.map_err(Error::internal)?
}

/// A response, or one chunk of it.
#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [Choice],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

/// What has arrived of a client's answers, and has not been sent.
struct Reply {
    model: Arc<Model>,
    format: Format,
    id: String,
    created: u64,
    drafts: Vec<Draft>,
    usage: Usage,
}

impl Reply {
    fn new(model: Arc<Model>, format: Format) -> Self {
        let prefix = if format.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            model,
            format,
            id: format!("{prefix}-{}", Uuid::new_v4().simple()),
            created: unix_time(),
            drafts: (0..format.answers).map(Draft::new).collect(),
            usage: Usage::default(),
        }
    }

    fn add(&mut self, update: Update) -> Result<()> {
        if let Event::Finished { usage, .. } = update.event {
            self.usage.generated_tokens += usage.generated_tokens;
            // A prompt counts once, however many answers it has.
            if update.index.is_multiple_of(self.format.answers_per_prompt) {
                self.usage.prompt_tokens += usage.prompt_tokens;
                self.usage.cached_tokens += usage.cached_tokens;
            }
        }
        self.drafts[update.index].add(&update.reasoning, update.event)
    }

    fn take_choice(&mut self, index: usize) -> Result<Choice> {
        self.drafts[index].take(self.format, self.model.text.tokenizer())
    }

    fn whole(mut self) -> Result<Response> {
        let choices = (0..self.format.answers).map(|index| self.take_choice(index));
        let choices = choices.collect::<Result<Vec<_>>>()?;
        Ok(Json(self.envelope(&choices, Some(self.usage()))).into_response())
    }

    fn envelope<'a>(&'a self, choices: &'a [Choice], usage: Option<Value>) -> Envelope<'a> {
        let object = match self.format.endpoint {
            Endpoint::Chat if self.format.is_streamed => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Text => "text_completion",
        };
        let Self { id, created, model, .. } = self;
        Envelope { id, object, created: *created, model: &model.name, choices, usage }
    }

    fn usage(&self) -> Value {
        let Usage { prompt_tokens, cached_tokens, generated_tokens, .. } = self.usage;
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated_tokens,
            "total_tokens": prompt_tokens + generated_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        })
    }
}

//! What has arrived of a client's answers, and has not been sent.

use std::sync::Arc;

use libmir_runtime::{Event, Update, Usage, Uuid};
use serde::Serialize;
use serde_json::{Value, json};

use super::choice::Draft;
use super::pieces::{self, Pieces};
use crate::error::Result;
use crate::model::{Model, unix_time};
use crate::request::{Endpoint, Format};

/// A response, or one chunk of it, but for its choices.
#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

pub struct Reply {
    pub format: Format,
    model: Arc<Model>,
    id: String,
    created: u64,
    drafts: Vec<Draft>,
    usage: Usage,
}

impl Reply {
    pub fn new(model: Arc<Model>, format: Format) -> Self {
        let prefix = if format.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            format,
            model,
            id: format!("{prefix}-{}", Uuid::new_v4().simple()),
            created: unix_time(),
            drafts: (0..format.answers).map(Draft::new).collect(),
            usage: Usage::default(),
        }
    }

    pub fn add(&mut self, update: Update) -> Result<()> {
        if let Event::Finished { usage, .. } = update.event {
            self.usage.generated_tokens += usage.generated_tokens;
            // A prompt counts once, however many answers it has.
            if update.index.is_multiple_of(self.format.answers_per_prompt) {
                self.usage.prompt_tokens += usage.prompt_tokens;
                self.usage.cached_tokens += usage.cached_tokens;
            }
        }
        self.drafts[update.index].add(update.event)
    }

    /// Whether answer `index` is a chat's that has yet to name its role.
    pub fn lacks_role(&self, index: usize) -> bool {
        self.format.endpoint == Endpoint::Chat && !self.drafts[index].has_begun
    }

    /// What has arrived of answer `index`.
    pub fn take_chunk(&mut self, index: usize) -> Pieces {
        let choice = self.drafts[index].take(self.format, self.model.text.tokenizer());
        self.envelope(std::iter::once(choice), None)
    }

    pub fn usage_chunk(&self) -> Pieces {
        self.envelope(std::iter::empty(), Some(self.usage()))
    }

    pub fn whole(mut self) -> Pieces {
        let (format, model) = (self.format, self.model.clone());
        let drafts = std::mem::take(&mut self.drafts).into_iter();
        let choices = drafts.map(move |mut draft| draft.take(format, model.text.tokenizer()));
        self.envelope(choices, Some(self.usage()))
    }

    fn envelope(
        &self,
        choices: impl Iterator<Item = Pieces> + Send + 'static,
        usage: Option<Value>,
    ) -> Pieces {
        let object = match self.format.endpoint {
            Endpoint::Chat if self.format.is_streamed => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Text => "text_completion",
        };
        let Self { id, created, model, .. } = self;
        let envelope = Envelope { id, object, created: *created, model: &model.name, usage };
        pieces::object(&envelope, [("choices", pieces::list(choices))])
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

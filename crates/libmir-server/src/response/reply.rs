//! What the response of each API does with the engine's updates.

use libmir_runtime::{Update, Usage, Uuid};
use serde_json::Value;

use super::pieces::Pieces;
use crate::admission::Sent;
use crate::error::{Error, Result};

/// What has arrived of a client's answers, and has not been sent.
pub trait Reply: Send {
    fn begin(&mut self, prompts: &[Sent], events: &mut Events);

    fn add(&mut self, update: Update, events: &mut Events) -> Result<()>;

    /// These two end a stream.
    fn end(&mut self, usage: Usage, events: &mut Events) -> Result<()>;
    fn fail(&mut self, error: &Error, events: &mut Events);

    fn whole(self: Box<Self>, usage: Usage) -> Pieces;
}

/// The text of server-sent events, unless the response is not streamed.
pub struct Events(pub Option<String>);

impl Events {
    pub fn are_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub fn send(&mut self, data: &str) {
        self.0.iter_mut().for_each(|text| text.extend(["data: ", data, "\n\n"]));
    }

    /// Sends an object under the name of its `type`.
    pub fn send_typed(&mut self, event: impl FnOnce() -> Value) {
        if let Some(text) = &mut self.0 {
            let event = event();
            *text += &format!(
                "event: {}\ndata: {event}\n\n",
                event["type"].as_str().unwrap_or_default()
            );
        }
    }
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", Uuid::new_v4().simple())
}

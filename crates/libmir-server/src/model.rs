//! What the server knows of its model, outside the engine.

use std::time::SystemTime;

use axum::http::StatusCode;
use libmir_models::images::ImageProcessor;
use libmir_models::text::{Fields, TextModel};
use libmir_runtime::backend::Limits;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::log::UnknownFields;

/// Text has about four bytes to a token. One with more than this is not worth tokenizing.
const MAX_BYTES_PER_TOKEN: usize = 16;

pub struct Model {
    pub name: String,
    pub text: TextModel,
    pub images: Option<ImageProcessor>,
    pub limits: Limits,
    pub unknown_fields: UnknownFields,
    created: u64,
}

impl Model {
    pub fn new(name: String, text: TextModel, limits: Limits) -> Self {
        Self {
            name,
            text,
            images: None,
            limits,
            unknown_fields: UnknownFields::default(),
            created: unix_time(),
        }
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        if name == self.name {
            return Ok(());
        }
        let message = format!("this server has only the model `{}`, not `{name}`", self.name);
        Err(Error::new(StatusCode::NOT_FOUND, message)
            .at("model")
            .with_code("model_not_found")
            .summarized("it is not the name of this model"))
    }

    /// Ignores the fields that were not taken.
    pub fn ignore(&self, fields: Fields) {
        self.unknown_fields.note(fields.into_rest().keys());
    }

    pub fn max_text_bytes(&self) -> usize {
        self.limits.max_context.saturating_mul(MAX_BYTES_PER_TOKEN)
    }

    /// Refuses text that is far too long for the context, before it is tokenized.
    pub fn check_text_length(&self, field: &str, bytes: usize) -> Result<()> {
        let (context, limit) = (self.limits.max_context, self.max_text_bytes());
        if bytes <= limit {
            return Ok(());
        }
        let cause =
            format!("{bytes} bytes are over the limit of {limit} for a context of {context}");
        Err(Error::too_long(field, cause))
    }

    /// Its entry in `/v1/models`.
    pub fn card(&self) -> Value {
        json!({
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "mir",
            "max_model_len": self.limits.max_context,
        })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

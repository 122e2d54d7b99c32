//! What the server knows of its model, outside the engine.

use std::time::SystemTime;

use axum::http::StatusCode;
use libmir_models::images::ImageProcessor;
use libmir_models::text::TextModel;
use libmir_runtime::backend::Limits;
use serde_json::{Value, json};

use crate::error::{Error, Result};

pub struct Model {
    pub name: String,
    pub text: TextModel,
    pub images: Option<ImageProcessor>,
    pub limits: Limits,
    created: u64,
}

impl Model {
    pub fn new(name: String, text: TextModel, limits: Limits) -> Self {
        Self { name, text, images: None, limits, created: unix_time() }
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        if name == self.name {
            return Ok(());
        }
        let message = format!("this server has only the model `{}`, not `{name}`", self.name);
        Err(Error::new(StatusCode::NOT_FOUND, message).at("model").with_code("model_not_found"))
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

//! Errors as OpenAI's clients expect them.

use std::fmt::Display;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use libmir_models::text::Error as TextError;
use libmir_runtime::{Error as EngineError, HandleError};
use serde_json::{Value, json};

/// A message may quote the request, but never much of it.
const MAX_MESSAGE_CHARACTERS: usize = 500;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    status: StatusCode,
    message: String,
    field: Option<String>,
    code: Option<&'static str>,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: shorten(message), field: None, code: None }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// A 400 that names its field.
    pub fn invalid(field: &str, cause: impl Display) -> Self {
        Self::bad_request(format_args!("`{field}`: {cause}")).at(field)
    }

    /// What went wrong in the engine, whose refusals are about the prompt in `field`.
    pub fn of_engine(field: &str, error: HandleError) -> Self {
        use EngineError::{ContextExceeded, QueueFull, RequestTooLarge};
        match error {
            HandleError::Refused(ContextExceeded { .. } | RequestTooLarge { .. }) => {
                Self::too_long(field, error)
            }
            HandleError::Refused(QueueFull { .. }) | HandleError::Full { .. } => Self::busy(error),
            HandleError::Refused(_) => Self::invalid(field, error),
            HandleError::FellBehind { .. } => Self::new(StatusCode::REQUEST_TIMEOUT, error),
            _ => Self::unavailable(error),
        }
    }

    /// What went wrong with the text in `field`, or with a setting.
    pub fn of_text(field: &str, error: TextError) -> Self {
        match error {
            TextError::Setting { name, cause } => Self::invalid(name, cause),
            TextError::Message { field: inner, cause } => {
                let dot = if inner.is_empty() { "" } else { "." };
                Self::invalid(&format!("{field}{dot}{inner}"), cause)
            }
            TextError::TooLong { .. } => Self::too_long(field, error),
            _ => Self::invalid(field, error),
        }
    }

    pub fn too_long(field: &str, cause: impl Display) -> Self {
        Self::invalid(field, cause).with_code("context_length_exceeded")
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn at(self, field: &str) -> Self {
        Self { field: Some(shorten(field)), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, field, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": field, "code": code}})
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(RETRY_AFTER, HeaderValue::from(1))]),
            StatusCode::UNAUTHORIZED => {
                Some([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))])
            }
            _ => None,
        };
        (self.status, header, Json(self.body())).into_response()
    }
}

fn shorten(text: impl Display) -> String {
    text.to_string().chars().take(MAX_MESSAGE_CHARACTERS).collect()
}

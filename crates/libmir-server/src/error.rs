//! Errors as OpenAI's and Anthropic's clients expect them.

use std::fmt::Display;

use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use libmir_models::text::Error as TextError;
use libmir_runtime::{Error as EngineError, HandleError};
use serde_json::{Value, json};

/// A message may quote the request, but never much of it.
const MAX_MESSAGE_CHARACTERS: usize = 500;

const TOO_LONG: &str = "context_length_exceeded";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    status: StatusCode,
    message: String,
    field: Option<String>,
    code: Option<&'static str>,
    /// What the log says in the place of a message that may hold any of the request.
    summary: Option<&'static str>,
    /// Whether the request asked for a stream.
    is_of_stream: bool,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self {
            status,
            message: shorten(message),
            field: None,
            code: None,
            summary: None,
            is_of_stream: false,
        }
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

    /// What ended an answer.
    pub fn of_answer(error: EngineError) -> Self {
        match error {
            EngineError::Callback { .. } => {
                Self::internal(error).summarized("its grammar or its decoder failed")
            }
            _ => Self::internal(error),
        }
    }

    /// What went wrong with the text in `field`, or with a setting.
    pub fn of_text(field: &str, error: TextError) -> Self {
        match error {
            TextError::Setting { name, cause } => Self::invalid(name, cause),
            TextError::Field { field, cause } => Self::invalid(&field, cause),
            TextError::Unsupported { field, cause } => {
                Self::invalid(&field, cause).with_code("unsupported_parameter")
            }
            TextError::NoCallSyntax => Self::invalid("tools", error),
            TextError::Grammar { is_of_tools, .. } => {
                let field = if is_of_tools { "tools" } else { "response_format" };
                Self::invalid(field, error).summarized("the grammar cannot be enforced")
            }
            TextError::NoPooling { .. } => Self::invalid("model", error),
            TextError::Template { .. } | TextError::Tokenizer { .. } => {
                Self::invalid(field, error).summarized("the chat template or the tokenizer failed")
            }
            TextError::TooLong { .. } => Self::too_long(field, error),
            _ => Self::invalid(field, error),
        }
    }

    pub fn too_long(field: &str, cause: impl Display) -> Self {
        // Clients look for these words.
        Self::invalid(field, format_args!("the prompt is too long: {cause}")).with_code(TOO_LONG)
    }

    pub fn of_stream(self, is_of_stream: bool) -> Self {
        Self { is_of_stream, ..self }
    }

    pub fn is_overflow_of_stream(&self) -> bool {
        self.is_of_stream && self.code == Some(TOO_LONG)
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

    pub fn summarized(self, summary: &'static str) -> Self {
        Self { summary: Some(summary), ..self }
    }

    /// The message, up to where it first quotes a value.
    pub fn cause(&self) -> String {
        let field = self.field.as_ref().map(|field| format!("`{field}`: ")).unwrap_or_default();
        let cause =
            self.summary.unwrap_or(self.message.strip_prefix(&field).unwrap_or(&self.message));
        let quotes = ["\"", " `", "{", "["].map(|quote| cause.find(quote).unwrap_or(cause.len()));
        field + cause[..quotes.into_iter().fold(cause.len(), usize::min)].trim_end()
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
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

impl From<TextError> for Error {
    fn from(error: TextError) -> Self {
        Self::of_text("messages", error)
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
        (self.status, header, Extension(self.clone()), Json(self.body())).into_response()
    }
}

fn shorten(text: impl Display) -> String {
    text.to_string().chars().take(MAX_MESSAGE_CHARACTERS).collect()
}

//! Turns the engine's updates into a response of one of the APIs, whole or streamed.

mod choice;
mod completions;
mod embeddings;
mod messages;
mod pieces;
mod reply;
mod responses;
mod scores;
mod stream;
mod transcript;
mod whole;

use std::sync::Arc;

use axum::response::Response;

pub use self::embeddings::respond as respond_with_embeddings;
use self::reply::Reply;
use crate::admission::{Answers, Intake};
use crate::error::{Error, Result};
use crate::request::{Endpoint, Format};

/// No work is spent on the request until `submission` is awaited.
pub async fn respond(
    intake: &Intake,
    format: Arc<Format>,
    submission: impl Future<Output = Result<Answers>> + Send + 'static,
) -> Result<Response> {
    let (model, shared) = (intake.model.clone(), format.clone());
    let reply: Box<dyn Reply> = match format.endpoint {
        Endpoint::Chat | Endpoint::Text => Box::new(completions::Completion::new(model, shared)),
        Endpoint::Responses => Box::new(responses::Items::new(model, shared)),
        Endpoint::Messages => Box::new(messages::Blocks::new(model, shared)),
    };
    if format.is_streamed {
        let response = stream::respond(reply, submission, intake.options.keep_alive).await;
        response.map_err(|error| error.of_stream(true))
    } else {
        whole::respond(reply, &format, submission, intake).await
    }
}

/// A client of the Responses API compacts its conversation only if a stream tells it of the overflow.
pub fn report_overflow(intake: &Intake, error: &Error) -> Response {
    stream::refuse(&mut responses::Items::new(intake.model.clone(), Arc::default()), error)
}

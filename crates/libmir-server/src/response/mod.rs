//! Turns the engine's updates into a response, whole or streamed.

mod choice;
mod pieces;
mod reply;
mod scores;
mod stream;
mod whole;

use axum::response::Response;

use self::reply::Reply;
use crate::admission::{Answers, Intake};
use crate::error::Result;
use crate::request::Format;

/// No work is spent on the request until `submission` is awaited.
pub async fn respond(
    intake: &Intake,
    format: Format,
    submission: impl Future<Output = Result<Answers>> + Send + 'static,
) -> Result<Response> {
    let reply = Reply::new(intake.model.clone(), format);
    if format.is_streamed {
        stream::respond(reply, submission, intake.options.keep_alive).await
    } else {
        whole::respond(reply, submission, &intake.answer_memory, &intake.pools.bytes).await
    }
}

//! Server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::future::ready;
use futures_util::stream::{iter, unfold};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::time::timeout;

use super::reply::{Events, Reply};
use crate::admission::Answers;
use crate::error::{Error, Result};

/// The last asks nginx to pass each chunk on at once.
const HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
];

/// Clients skip it, and proxies see that the stream is alive.
const COMMENT: &str = ": keep-alive\n\n";

/// A refusal has its own status, unless it takes so long that the stream has had to begin.
pub async fn respond(
    mut reply: Box<dyn Reply>,
    submission: impl Future<Output = Result<Answers>> + Send + 'static,
    keep_alive: Duration,
) -> Result<Response> {
    let mut submission = submission.boxed();
    let (comment, submission) = match timeout(keep_alive, &mut submission).await {
        Ok(answers) => (None, ready(Ok(answers?)).boxed()),
        Err(_) => (Some(COMMENT.into()), submission),
    };
    let writes = submission.map(move |answers| match answers {
        Ok(answers) => writes(reply, answers).left_stream(),
        Err(error) => iter([failure(&mut *reply, &error)]).right_stream(),
    });
    let writes = unfold(writes.flatten_stream().boxed(), move |mut writes| async move {
        let write = timeout(keep_alive, writes.next()).await;
        Some((write.unwrap_or_else(|_| Some(COMMENT.into()))?, writes))
    });
    let body = Body::from_stream(iter(comment).chain(writes).map(Ok::<_, Infallible>));
    Ok((HEADERS, body).into_response())
}

/// A stream that only tells of an error.
pub fn refuse(reply: &mut dyn Reply, error: &Error) -> Response {
    (HEADERS, Extension(error.clone()), failure(reply, error)).into_response()
}

/// The events of updates that arrive together share one write, so a busy server catches up.
fn writes(mut reply: Box<dyn Reply>, answers: Answers) -> impl Stream<Item = String> {
    let mut first = Events(Some(String::new()));
    reply.begin(&answers.prompts, &mut first);
    let later = unfold(Some((reply, answers)), |state| async {
        let (mut reply, mut answers) = state?;
        let mut events = Events(Some(String::new()));
        let outcome = write_next(&mut *reply, &mut answers, &mut events).await;
        if let Err(error) = &outcome {
            answers.fail(error);
            reply.fail(error, &mut events);
        }
        Some((events.0?, (outcome.is_ok() && !answers.are_over()).then_some((reply, answers))))
    });
    iter(first.0).chain(later).filter(|text| ready(!text.is_empty()))
}

async fn write_next(
    reply: &mut dyn Reply,
    answers: &mut Answers,
    events: &mut Events,
) -> Result<()> {
    answers.next().await?.into_iter().try_for_each(|update| reply.add(update, events))?;
    if answers.are_over() { reply.end(answers.usage(), events) } else { Ok(()) }
}

fn failure(reply: &mut dyn Reply, error: &Error) -> String {
    let mut events = Events(Some(String::new()));
    reply.fail(error, &mut events);
    events.0.unwrap_or_default()
}

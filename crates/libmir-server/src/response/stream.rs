//! Server-sent events: a chunk for each token, and one that ends each answer.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::future::ready;
use futures_util::stream::{iter, unfold};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::time::timeout;

use super::pieces::Pieces;
use super::reply::Reply;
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
const DONE: &str = "data: [DONE]\n\n";

/// A refusal has its own status, unless it takes so long that the stream has had to begin.
pub async fn respond(
    reply: Reply,
    submission: impl Future<Output = Result<Answers>> + Send + 'static,
    keep_alive: Duration,
) -> Result<Response> {
    let mut submission = submission.boxed();
    let (comment, submission) = match timeout(keep_alive, &mut submission).await {
        Ok(answers) => (None, ready(Ok(answers?)).boxed()),
        Err(_) => (Some(COMMENT.into()), submission),
    };
    let writes = submission.map(|answers| match answers {
        Ok(answers) => writes(reply, answers).left_stream(),
        Err(error) => iter([failure(&error)]).right_stream(),
    });
    let writes = unfold(writes.flatten_stream().boxed(), move |mut writes| async move {
        let write = timeout(keep_alive, writes.next()).await;
        Some((write.unwrap_or_else(|_| Some(COMMENT.into()))?, writes))
    });
    let body = Body::from_stream(iter(comment).chain(writes).map(Ok::<_, Infallible>));
    Ok((HEADERS, body).into_response())
}

/// The chunks of updates that arrive together share one write, so a busy server catches up.
fn writes(reply: Reply, answers: Answers) -> impl Stream<Item = String> {
    unfold(Some((reply, answers)), |state| async {
        let (mut reply, mut answers) = state?;
        let mut events = String::new();
        Some(match write_next(&mut reply, &mut answers, &mut events).await {
            Err(error) => (events + &failure(&error), None),
            Ok(()) if answers.are_over() => (events + DONE, None),
            Ok(()) => (events, Some((reply, answers))),
        })
    })
}

async fn write_next(reply: &mut Reply, answers: &mut Answers, events: &mut String) -> Result<()> {
    for update in answers.next().await? {
        let index = update.index;
        // OpenAI's client takes the first chunk for an empty one, and would count its scores twice.
        if reply.lacks_role(index) {
            write(reply.take_chunk(index), events)?;
        }
        reply.add(update)?;
        write(reply.take_chunk(index), events)?;
    }
    if answers.are_over() && reply.format.streams_usage {
        write(reply.usage_chunk(), events)?;
    }
    Ok(())
}

fn write(chunk: Pieces, events: &mut String) -> Result<()> {
    events.extend(["data: ", &chunk.collect::<Result<String>>()?, "\n\n"]);
    Ok(())
}

fn failure(error: &Error) -> String {
    format!("data: {}\n\n{DONE}", error.body())
}

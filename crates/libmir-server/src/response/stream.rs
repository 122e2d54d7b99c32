//! Server-sent events: a chunk for each token, and one that ends each answer.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream::unfold;
use serde::Serialize;

use super::Reply;
use crate::engine::Updates;
use crate::error::{Error, Result};
use crate::request::Endpoint;

/// The last asks nginx to pass each chunk on at once.
const HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
];

/// The chunks of updates that arrive together share one write, so a busy server catches up.
pub(super) fn respond(reply: Reply, updates: Updates) -> Response {
    let writes = unfold(Some((reply, updates)), |state| async {
        let (mut reply, mut updates) = state?;
        let mut events = String::new();
        let outcome = write_next(&mut reply, &mut updates, &mut events).await;
        if let Err(error) = &outcome {
            events += &format!("data: {}\n\n", error.body());
        }
        let is_over = outcome.is_err() || updates.are_over();
        if is_over {
            events += "data: [DONE]\n\n";
        }
        Some((Ok::<_, Infallible>(events), (!is_over).then_some((reply, updates))))
    });
    (HEADERS, Body::from_stream(writes)).into_response()
}

async fn write_next(reply: &mut Reply, updates: &mut Updates, events: &mut String) -> Result<()> {
    for update in updates.next().await? {
        let index = update.index;
        // OpenAI's client takes the first chunk for an empty one, and would count its scores twice.
        if reply.format.endpoint == Endpoint::Chat && !reply.drafts[index].has_begun {
            write_choice(reply, index, events)?;
        }
        reply.add(update)?;
        write_choice(reply, index, events)?;
    }
    if updates.are_over() && reply.format.streams_usage {
        write(&reply.envelope(&[], Some(reply.usage())), events)?;
    }
    Ok(())
}

fn write_choice(reply: &mut Reply, index: usize, events: &mut String) -> Result<()> {
    let choices = [reply.take_choice(index)?];
    write(&reply.envelope(&choices, None), events)
}

fn write(chunk: &impl Serialize, events: &mut String) -> Result<()> {
    events.extend(["data: ", &serde_json::to_string(chunk).map_err(Error::internal)?, "\n\n"]);
    Ok(())
}

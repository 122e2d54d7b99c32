//! A response that is sent when all its answers have ended.

use std::iter::Peekable;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::{iter, try_unfold};
use libmir_runtime::{Delta, Event};

use super::pieces::Pieces;
use super::reply::Reply;
use super::scores::scored_bytes;
use crate::admission::Answers;
use crate::budget::{Budget, Share};
use crate::error::Result;
use crate::workers::Workers;

/// A longer response is written in parts of about this size, as the client takes them.
const PART_BYTES: usize = 256 << 10;

pub async fn respond(
    mut reply: Reply,
    submission: impl Future<Output = Result<Answers>>,
    budget: &Budget,
    workers: &Workers,
) -> Result<Response> {
    let token_bytes = reply.format.top_tokens.map_or(0, scored_bytes);
    let least_tokens = reply.format.answers.saturating_mul(reply.format.least_tokens);
    budget.check(least_tokens.saturating_mul(token_bytes))?;

    let (mut answers, mut share) = (submission.await?, budget.empty_share());
    while !answers.are_over() {
        for update in answers.next().await? {
            share.grow(token_bytes + text_bytes(&update.event))?;
            reply.add(update)?;
        }
    }
    drop(answers);

    let unsent = Unsent { pieces: reply.whole().peekable(), share, workers: workers.clone() };
    let body = match unsent.write_part().await? {
        (text, None) => Body::from(text),
        (text, rest) => {
            let rest = try_unfold(rest, async |rest| match rest {
                Some(rest) => rest.write_part().await.map(Some),
                None => Ok(None),
            });
            Body::from_stream(iter([Ok(text)]).chain(rest))
        }
    };
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

/// A string may be half empty, and reasoning is sent twice.
fn text_bytes(event: &Event) -> usize {
    let bytes = event.deltas().iter().map(|delta| match delta {
        Delta::Answer(text) | Delta::Reasoning(text) => 2 * text.len(),
        _ => 0,
    });
    bytes.sum()
}

struct Unsent {
    pieces: Peekable<Pieces>,
    share: Share,
    workers: Workers,
}

impl Unsent {
    /// The next part, and what is left.
    async fn write_part(mut self) -> Result<(String, Option<Self>)> {
        let (workers, size) = (self.workers.clone(), self.share.bytes().min(PART_BYTES));
        let write = move || {
            let mut text = String::new();
            while let Some(piece) = self.pieces.next_if(|_| text.len() < PART_BYTES) {
                text += &piece?;
            }
            Ok((text, self.pieces.peek().is_some().then_some(self)))
        };
        workers.run(size, write).await
    }
}

//! A response that is sent when all its answers have ended.

use std::iter::Peekable;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::{iter, try_unfold};
use libmir_runtime::{Delta, Event};

use super::pieces::Pieces;
use super::reply::{Events, Reply};
use super::scores::scored_bytes;
use crate::admission::{Answers, Intake};
use crate::budget::Share;
use crate::error::Result;
use crate::request::Format;
use crate::workers::Workers;

/// A longer response is written in parts of about this size, as the client takes them.
const PART_BYTES: usize = 256 << 10;

/// What a call takes beside its name and its arguments.
const CALL_BYTES: usize = 256;

pub async fn respond(
    mut reply: Box<dyn Reply>,
    format: &Format,
    submission: impl Future<Output = Result<Answers>>,
    intake: &Intake,
) -> Result<Response> {
    let token_bytes = format.top_tokens.map_or(0, scored_bytes)
        + usize::from(format.lists_ids) * size_of::<u64>();
    let least_tokens = format.answers.saturating_mul(format.least_tokens);
    intake.answer_memory.check(least_tokens.saturating_mul(token_bytes))?;

    let (mut answers, mut share) = (submission.await?, intake.answer_memory.empty_share());
    let echoed: usize = answers.prompts.iter().map(|prompt| prompt.text.len()).sum();
    share.grow(echoed * format.answers_per_prompt)?;
    reply.begin(&answers.prompts, &mut Events(None));
    while !answers.are_over() {
        for update in answers.next().await? {
            share.grow(token_bytes * tokens(&update.event) + text_bytes(&update.event))?;
            reply.add(update, &mut Events(None))?;
        }
    }
    let pieces = reply.whole(answers.usage());
    drop(answers);
    send(pieces, share, &intake.pools.bytes).await
}

/// Sends JSON, which holds `share` until all of it is written.
pub async fn send(pieces: Pieces, share: Share, workers: &Workers) -> Result<Response> {
    let unsent = Unsent { pieces: pieces.peekable(), share, workers: workers.clone() };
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

fn tokens(event: &Event) -> usize {
    match event {
        Event::Report { report, .. } => report.prompt_log_probabilities.len(),
        _ => 1,
    }
}

/// A string may be half empty, and reasoning is sent twice.
fn text_bytes(event: &Event) -> usize {
    let bytes = event.deltas().iter().map(|delta| match delta {
        Delta::Answer(text) | Delta::Reasoning(text) | Delta::Arguments(text) => 2 * text.len(),
        Delta::Call(name) => name.len() + CALL_BYTES,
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

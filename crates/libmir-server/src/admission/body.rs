//! Reads request bodies within limits of size, time and total memory.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::budget::{Budget, Share};
use crate::error::{Error, Result};
use crate::options::ServerOptions;

/// The memory for all bodies is that of this many of the largest, and at least the floor.
const BUDGET_BODIES: usize = 16;
const BUDGET_FLOOR_BYTES: usize = 256 << 20;

const DISCARD_TIME: Duration = Duration::from_secs(5);

pub struct BodyReader {
    max_bytes: usize,
    timeout: Duration,
    /// It is taken as bytes arrive, so a slow client holds little.
    budget: Budget,
}

/// A whole body, with its share of the budget.
pub struct Received {
    pub bytes: Vec<u8>,
    pub share: Share,
}

impl BodyReader {
    pub fn new(options: &ServerOptions) -> Self {
        let max_bytes = options.max_body_bytes;
        let total = max_bytes.saturating_mul(BUDGET_BODIES).max(BUDGET_FLOOR_BYTES);
        Self { max_bytes, timeout: options.client_timeout, budget: Budget::new("bodies", total) }
    }

    pub async fn read(&self, body: Body) -> Result<Received> {
        let announced = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        let outcome = timeout(self.timeout, self.gather(&mut chunks, announced)).await;
        let outcome = outcome.map_err(|_| {
            let message = format!("the body did not arrive within {:?}", self.timeout);
            Error::new(StatusCode::REQUEST_TIMEOUT, message)
        })?;
        outcome.inspect_err(|_| discard(chunks))
    }

    async fn gather(&self, chunks: &mut BodyDataStream, announced: u64) -> Result<Received> {
        self.check_size(announced)?;
        let mut received = Received { bytes: Vec::new(), share: self.budget.empty_share() };
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| Error::bad_request("the body is cut off or garbled"))?;
            self.check_size((received.bytes.len() + chunk.len()) as u64)?;
            received.share.grow(chunk.len())?;
            received.bytes.extend_from_slice(&chunk);
        }
        Ok(received)
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        if bytes <= self.max_bytes as u64 {
            return Ok(());
        }
        let message = format!("the body is over the limit of {} bytes", self.max_bytes);
        Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message))
    }
}

/// Reads on for a while behind a refusal. To close on unread bytes would reset the connection, and
/// a client that is still sending would never see the response.
pub fn discard(chunks: BodyDataStream) {
    tokio::spawn(timeout(DISCARD_TIME, chunks.all(|chunk| async move { chunk.is_ok() })));
}

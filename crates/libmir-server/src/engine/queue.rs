//! The clients' side of the engine's thread.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use axum::http::StatusCode;
use libmir_runtime::Event;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use super::{Command, Job, Submission, Update};
use crate::error::{Error, Result};
use crate::metrics::Metrics;

/// A client is dropped when it is this many tokens behind, for each of its answers.
const MAX_BACKLOG: usize = 4096;

/// The most updates that one poll takes, so that other tasks get their turn.
const MAX_BURST: usize = 128;

/// Why the engine's last step failed, if it did.
type Health = watch::Receiver<Option<String>>;

pub struct Queue {
    commands: Sender<Command>,
    /// The answers that may run or wait.
    capacity: usize,
    places: Arc<Semaphore>,
    health: Health,
    metrics: Arc<Metrics>,
}

impl Queue {
    pub(super) fn new(
        commands: Sender<Command>,
        capacity: usize,
        health: Health,
        metrics: Arc<Metrics>,
    ) -> Self {
        let places = Arc::new(Semaphore::new(capacity.min(Semaphore::MAX_PERMITS)));
        Self { commands, capacity, places, health, metrics }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn check_health(&self) -> Result<()> {
        check(&self.health)
    }

    /// Refuses a request before any work is spent on it.
    pub fn check_room(&self) -> Result<()> {
        self.check_health()?;
        if self.places.available_permits() == 0 { Err(self.full()) } else { Ok(()) }
    }

    /// Queues all the jobs or none. A refusal names `field`.
    pub async fn submit(&self, jobs: Vec<Job>, field: &str) -> Result<Updates> {
        let answers: usize = jobs.iter().map(|job| job.answers.len()).sum();
        // A tiny file becomes megabytes of pixels, so an image takes a place too.
        let images: usize = jobs.iter().map(|job| job.prompt.spans.len()).sum();
        let wanted = (answers + images).min(self.capacity);
        let places = self.places.clone().try_acquire_many_owned(wanted as u32);
        let places = places.map_err(|_| self.full())?;
        let (sender, receiver) = mpsc::channel(MAX_BACKLOG * answers);
        // It exists before the wait, so that a client that leaves meanwhile is swept too.
        let updates = Updates {
            receiver,
            unfinished: answers,
            queued: Some(Instant::now()),
            commands: self.commands.clone(),
            health: self.health.clone(),
            metrics: self.metrics.clone(),
        };
        let (reply, accepted) = oneshot::channel();
        let submission = Submission { jobs, updates: sender, places };
        self.commands.send(Command::Submit(submission, reply)).map_err(|_| stopped())?;
        accepted.await.map_err(|_| stopped())?.map_err(|error| Error::refused(field, &error))?;
        Ok(updates)
    }

    fn full(&self) -> Error {
        let capacity = self.capacity;
        Error::busy(format_args!("the queue is full: at most {capacity} answers may run or wait"))
    }
}

/// One client's updates. Dropping it cancels the answers that have not ended.
pub struct Updates {
    receiver: mpsc::Receiver<Update>,
    unfinished: usize,
    /// Until the first update arrives.
    queued: Option<Instant>,
    commands: Sender<Command>,
    health: Health,
    metrics: Arc<Metrics>,
}

impl Updates {
    pub fn are_over(&self) -> bool {
        self.unfinished == 0
    }

    /// Waits for an update, and takes those behind it too.
    pub async fn next(&mut self) -> Result<Vec<Update>> {
        let mut updates = Vec::new();
        if self.receiver.recv_many(&mut updates, MAX_BURST).await == 0 {
            check(&self.health)?;
            let message = format!("the client fell more than {MAX_BACKLOG} tokens behind");
            return Err(Error::new(StatusCode::REQUEST_TIMEOUT, message));
        }
        if let Some(queued) = self.queued.take() {
            self.metrics.first_token_seconds.observe(queued.elapsed().as_secs_f64());
        }
        let is_last = |update: &&Update| matches!(update.event, Event::Finished { .. });
        self.unfinished -= updates.iter().filter(is_last).count();
        Ok(updates)
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        if !self.are_over() {
            self.receiver.close();
            let _ = self.commands.send(Command::Sweep);
        }
    }
}

fn check(health: &Health) -> Result<()> {
    health.has_changed().map_err(|_| stopped())?;
    let Some(cause) = &*health.borrow() else { return Ok(()) };
    Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("the engine is failing: {cause}")))
}

fn stopped() -> Error {
    Error::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped")
}

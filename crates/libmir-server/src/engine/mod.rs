//! The engine's thread, and the channels to and from it.

mod queue;
mod worker;

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use libmir_models::text::{Reasoning, ReplyDecoder};
use libmir_runtime::backend::Executor;
use libmir_runtime::{Engine, Event, Prompt, RequestOptions};
use tokio::sync::{OwnedSemaphorePermit, mpsc::Sender, oneshot, watch};

pub use self::queue::{Queue, Updates};
use self::worker::Worker;
use crate::metrics::Metrics;

/// A prompt, and the answers to it that a client wants.
pub struct Job {
    pub prompt: Prompt,
    pub answers: Vec<(RequestOptions, Reasoning)>,
}

impl Job {
    pub fn new(prompt: Prompt) -> Self {
        Self { prompt, answers: Vec::new() }
    }

    pub fn add(
        &mut self,
        options: RequestOptions,
        (decoder, reasoning): (ReplyDecoder, Reasoning),
    ) {
        self.answers.push((options.with_decoder(decoder), reasoning));
    }
}

/// News of one of a client's answers.
pub struct Update {
    /// The answer's place among those of all its client's jobs.
    pub index: usize,
    pub reasoning: String,
    pub event: Event,
}

enum Command {
    Submit(Submission, oneshot::Sender<libmir_runtime::Result<()>>),
    /// Some client has gone.
    Sweep,
}

struct Submission {
    jobs: Vec<Job>,
    updates: Sender<Update>,
    /// In the queue: at least one for each answer.
    places: OwnedSemaphorePermit,
}

/// The thread ends when the queue and all its [`Updates`] are dropped.
pub fn start<E: Executor + Send + 'static>(
    engine: Engine<E>,
    max_queue: usize,
    metrics: Arc<Metrics>,
) -> io::Result<(Queue, JoinHandle<()>)> {
    let capacity = engine.executor().limits().max_sequences.saturating_add(max_queue);
    let (commands, inbox) = mpsc::channel();
    let (failure, health) = watch::channel(None);
    let queue = Queue::new(commands, capacity, health, metrics.clone());
    metrics.publish(engine.statistics());
    let worker = Worker::new(engine, failure, metrics);
    Ok((queue, thread::Builder::new().name("engine".into()).spawn(move || worker.run(&inbox))?))
}

//! The loop of the engine's thread. It never waits for a client.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use libmir_models::text::Reasoning;
use libmir_runtime::backend::Executor;
use libmir_runtime::{Engine, Event, RequestId, RequestOptions, Result};
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, mpsc::Sender, watch};

use super::{Command, Job, Submission, Update};
use crate::metrics::Metrics;

/// How often an engine that has failed is tried again.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Where the events of one answer go.
struct Route {
    index: usize,
    reasoning: Reasoning,
    updates: Sender<Update>,
    _places: Option<OwnedSemaphorePermit>,
}

pub(super) struct Worker<E: Executor> {
    /// It is dropped first, so that clients who lose their route to a panic can tell why.
    failure: watch::Sender<Option<String>>,
    routes: FxHashMap<RequestId, Route>,
    engine: Engine<E>,
    metrics: Arc<Metrics>,
}

impl<E: Executor> Worker<E> {
    pub fn new(
        engine: Engine<E>,
        failure: watch::Sender<Option<String>>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self { failure, routes: FxHashMap::default(), engine, metrics }
    }

    pub fn run(mut self, inbox: &Receiver<Command>) {
        loop {
            if self.engine.is_idle() {
                match inbox.recv_timeout(PROBE_INTERVAL) {
                    Ok(command) => self.obey(command),
                    Err(RecvTimeoutError::Timeout) => self.probe(),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
            inbox.try_iter().for_each(|command| self.obey(command));
            if !self.engine.is_idle() {
                self.step();
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(submission, reply) => {
                let updates = submission.updates.clone();
                let outcome = self.submit(submission);
                if outcome.is_err() {
                    self.cancel(|route| route.updates.same_channel(&updates));
                }
                let _ = reply.send(outcome);
            }
            Command::Sweep => self.cancel(|route| route.updates.is_closed()),
        }
    }

    /// A prompt's later answers are forks of its first, so it is computed once.
    fn submit(&mut self, Submission { jobs, updates, mut places }: Submission) -> Result<()> {
        let (mut index, count): (_, usize) = (0, jobs.iter().map(|job| job.answers.len()).sum());
        for Job { prompt, answers } in jobs {
            let mut first = None;
            for (options, reasoning) in answers {
                let request = match first {
                    None => *first.insert(self.engine.submit(prompt.clone(), options)?),
                    Some(first) => self.engine.fork(first, options)?,
                };
                // The last answer holds the places that are left.
                let _places =
                    places.split(if index + 1 == count { places.num_permits() } else { 1 });
                let updates = updates.clone();
                self.routes.insert(request, Route { index, reasoning, updates, _places });
                index += 1;
            }
        }
        Ok(())
    }

    fn cancel(&mut self, is_unwanted: impl Fn(&Route) -> bool) {
        for (request, _) in self.routes.extract_if(|_, route| is_unwanted(route)) {
            if self.engine.cancel(request).is_ok() {
                self.metrics.cancelled.inc();
            }
        }
    }

    /// A failing engine takes no requests, so only one of its own can show that it works again. On
    /// a poisoned device none ever does.
    fn probe(&mut self) {
        if self.failure.borrow().is_some() {
            let _ = self.engine.submit([0], RequestOptions::new().with_max_tokens(1));
        }
    }

    fn step(&mut self) {
        let started = Instant::now();
        let outcome = self.engine.step();
        self.metrics.step_seconds.observe(started.elapsed().as_secs_f64());
        self.metrics.publish(self.engine.statistics());
        let events = match outcome {
            Ok(events) => events,
            Err(error) => return drop(self.failure.send_replace(Some(error.to_string()))),
        };
        let tokens = events.iter().filter(|event| matches!(event, Event::Token { .. })).count();
        if tokens > 0 {
            self.metrics.generated_tokens.inc_by(tokens as u64);
            self.failure.send_if_modified(|failure| failure.take().is_some());
        }
        events.into_iter().for_each(|event| self.deliver(event));
    }

    fn deliver(&mut self, event: Event) {
        let request = event.request();
        let Some(route) = self.routes.get(&request) else { return };
        let is_last = matches!(event, Event::Finished { .. });
        let update = Update { index: route.index, reasoning: route.reasoning.take(), event };
        let updates = route.updates.clone();
        // The place is free before the client learns that its answer has ended.
        if is_last {
            self.routes.remove(&request);
        }
        if updates.try_send(update).is_err() {
            self.cancel(|route| route.updates.same_channel(&updates));
        }
    }
}

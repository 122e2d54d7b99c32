//! Runs many requests at once on an executor.

mod callback;
mod event;
mod request;
mod rules;
mod scheduler;
mod sequence;
mod text;

use std::collections::VecDeque;
use std::fmt;

pub use event::{Answer, AnswerCollector, Delta, Event, FinishReason, Usage};
pub use request::{Constraint, Prompt, RequestId, RequestOptions};
use scheduler::{Batch, Scheduler};
pub use text::TextDecoder;

use crate::backend::{Executor, MAX_STEPS_IN_FLIGHT, Step};
use crate::error::{Error, Result};

/// How an [`Engine`] schedules. Its sizes are those of its executor's
/// [`Limits`](crate::backend::Limits).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Whether a prompt reuses the pages of earlier requests that began alike. Default: on.
    pub prefix_cache: bool,
    /// While this many requests wait to start, others are refused. Default: no bound.
    pub max_waiting: Option<usize>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { prefix_cache: true, max_waiting: None }
    }
}

impl EngineOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`prefix_cache`](Self::prefix_cache).
    #[must_use]
    pub fn with_prefix_cache(mut self, prefix_cache: bool) -> Self {
        self.prefix_cache = prefix_cache;
        self
    }

    /// Sets [`max_waiting`](Self::max_waiting).
    #[must_use]
    pub fn with_max_waiting(self, max_waiting: usize) -> Self {
        Self { max_waiting: Some(max_waiting), ..self }
    }
}

/// An engine's load now, and its totals since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Requests that hold pages.
    pub running: usize,
    /// Requests that have not started, or were preempted.
    pub waiting: usize,
    /// Pages that no request holds.
    pub free_pages: usize,
    /// Those of the free pages that still hold a cached prefix.
    pub cached_pages: usize,
    /// Steps enqueued.
    pub steps: u64,
    /// Times that a request had to give up its pages.
    pub preemptions: u64,
    /// Requests that started from cached or forked pages.
    pub prefix_hits: u64,
    /// Prompt tokens of the requests that have started.
    pub prompt_tokens: u64,
    /// Those of them that were not computed again.
    pub cached_tokens: u64,
}

/// Serves many requests at once on one executor, whose whole KV pool it manages.
///
/// Each step decodes every running request, and fills its other rows with chunks of new prompts.
/// The next step is enqueued before this one is read, so a device does not wait for the host. When
/// pages run out, the newest request gives up its own, and later goes on where it stopped.
///
/// The engine starts no thread, and is `Send` if its executor is. To keep the executor, lend it as
/// `&mut`: a dropped engine leaves no step in flight.
///
/// ```
/// use libmir_runtime::backend::Executor;
/// use libmir_runtime::{Engine, EngineOptions, Event, RequestOptions};
///
/// fn stream<E: Executor>(session: E, prompts: &[&[u32]]) -> Result<(), E::Error> {
///     let mut engine = Engine::new(session, EngineOptions::new())?;
///     for &prompt in prompts {
///         engine.submit(prompt, RequestOptions::new().with_max_tokens(64))?;
///     }
///     while !engine.is_idle() {
///         for event in engine.step()? {
///             match event {
///                 Event::Token { request, token, .. } => println!("{request}: {token}"),
///                 Event::Finished { request, outcome, .. } => println!("{request}: {outcome:?}"),
///                 _ => {}
///             }
///         }
///     }
///     Ok(())
/// }
/// ```
pub struct Engine<E: Executor> {
    executor: E,
    scheduler: Scheduler,
    /// Oldest first.
    in_flight: VecDeque<Batch>,
    /// Steps in the executor's queue. After an error that may be fewer than the batches.
    unread: usize,
}

impl<E: Executor> Engine<E> {
    /// Takes over an executor that has no step in flight.
    pub fn new(executor: E, options: EngineOptions) -> Result<Self> {
        let scheduler = Scheduler::new(*executor.limits(), options)?;
        Ok(Self { executor, scheduler, in_flight: VecDeque::new(), unread: 0 })
    }

    /// Keeps later requests from any id from `vocabulary` on, as a tokenizer of that size needs.
    ///
    /// It takes a mask in each step, which a session's own
    /// [`sampled_vocabulary`](crate::SessionOptions::sampled_vocabulary) does not.
    pub fn limit_vocabulary(&mut self, vocabulary: usize) {
        self.scheduler.limit_vocabulary(vocabulary);
    }

    /// Queues a request. One that could not run to its end even alone is refused here.
    pub fn submit(
        &mut self,
        prompt: impl Into<Prompt>,
        options: RequestOptions,
    ) -> Result<RequestId> {
        let prompt = prompt.into();
        prompt.spans.iter().try_for_each(|span| self.executor.check_span(span))?;
        self.scheduler.submit(prompt, options, None)
    }

    /// Queues a request whose prompt is that of `source` and the answer reported so far.
    ///
    /// It shares the source's full pages and copies a partial one, with or without the prefix
    /// cache. For `n` answers to one prompt, submit it and fork it `n - 1` times, with other seeds.
    /// Fails with [`Error::UnknownRequest`] if the source has ended.
    pub fn fork(&mut self, source: RequestId, options: RequestOptions) -> Result<RequestId> {
        self.scheduler.fork(source, options)
    }

    /// Ends a request with [`FinishReason::Cancelled`], which the next step reports. Its pages are
    /// freed once no step in flight writes them.
    ///
    /// Fails with [`Error::UnknownRequest`], and changes nothing, if it has already ended.
    pub fn cancel(&mut self, request: RequestId) -> Result<()> {
        self.scheduler.cancel(request)
    }

    /// Enqueues what it can, waits for the oldest step, and returns what happened. That may be
    /// nothing, as in the middle of a long prompt. An idle engine returns at once.
    ///
    /// An error is the executor's. The requests in flight then end with [`Error::StepFailed`],
    /// which the next call reports, and the waiting ones stay.
    pub fn step(&mut self) -> Result<Vec<Event>, E::Error> {
        self.step_observed(|_| ())
    }

    /// As [`step`](Self::step), and tells `observe` the load whenever a step is about to run.
    pub fn step_observed(
        &mut self,
        observe: impl FnMut(Statistics),
    ) -> Result<Vec<Event>, E::Error> {
        if let Err(error) = self.fill_queue(observe).and_then(|()| self.read_oldest()) {
            let failure = Error::StepFailed { message: error.to_string() };
            self.drain();
            for batch in self.in_flight.drain(..) {
                self.scheduler.abandon(&batch, &failure)?;
            }
            return Err(error);
        }
        Ok(self.scheduler.take_events())
    }

    /// Steps until the engine is idle, and returns the answers in the order of their requests.
    /// They lack what earlier calls of [`step`](Self::step) have reported.
    pub fn run(&mut self) -> Result<Vec<Answer>, E::Error> {
        let (mut collector, mut answers) = (AnswerCollector::new(), Vec::new());
        while !self.is_idle() {
            answers.extend(self.step()?.into_iter().filter_map(|event| collector.push(event)));
        }
        answers.sort_by_key(|answer| answer.request);
        Ok(answers)
    }

    /// Whether every request has ended, every event is reported, and no step is in flight.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// The load and the totals.
    pub fn statistics(&self) -> Statistics {
        self.scheduler.statistics()
    }

    /// The executor, for its limits and diagnostics.
    pub fn executor(&self) -> &E {
        &self.executor
    }

    fn fill_queue(&mut self, mut observe: impl FnMut(Statistics)) -> Result<(), E::Error> {
        while self.in_flight.len() < MAX_STEPS_IN_FLIGHT
            && let Some(batch) = self.scheduler.plan(!self.in_flight.is_empty())?
        {
            observe(self.statistics());
            let enqueued = self.enqueue(&batch);
            self.in_flight.push_back(batch);
            enqueued?;
        }
        Ok(())
    }

    fn enqueue(&mut self, batch: &Batch) -> Result<(), E::Error> {
        for copy in &batch.copies {
            self.executor.copy_page(copy.from, copy.to)?;
        }
        self.executor.enqueue(&Step::new(&self.scheduler.sequences(batch)))?;
        self.unread += 1;
        Ok(())
    }

    fn read_oldest(&mut self) -> Result<(), E::Error> {
        let Some(batch) = self.in_flight.front() else { return Ok(()) };
        self.unread -= 1;
        let output = self.executor.read()?;
        let completed = self.scheduler.complete(batch, output);
        self.in_flight.pop_front();
        Ok(completed?)
    }

    /// Waits for the steps whose results nobody wants. A lasting fault shows again in a later call.
    fn drain(&mut self) {
        for _ in 0..std::mem::take(&mut self.unread) {
            let _ = self.executor.read();
        }
    }
}

impl<E: Executor> Drop for Engine<E> {
    fn drop(&mut self) {
        self.drain();
    }
}

impl<E: Executor> fmt::Debug for Engine<E> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Engine")
            .field("limits", self.executor.limits())
            .field("statistics", &self.statistics())
            .finish_non_exhaustive()
    }
}

use std::future::poll_fn;
use std::sync::mpsc::Sender;
use std::task::{Context, Poll, ready};

use pollster::block_on;
use uuid::Uuid;

use super::error::HandleError;
use super::mailbox::{Mailbox, Update};
use super::submission::Command;
use super::tally::Count;

use crate::engine::{Answer, AnswerCollector, Event};

/// A stream of news about some answers, which ends when all have finished, or with an error.
///
/// It is a blocking [`Iterator`], and [`recv`](Self::recv) works on any async runtime. Dropping it
/// cancels the answers that have not ended. Each answer keeps its place in the queue until its last
/// update has been read.
#[derive(Debug)]
#[must_use = "dropping it cancels its answers"]
pub struct Updates {
    pub(super) id: Uuid,
    pub(super) mailbox: Mailbox,
    /// One for each answer whose end has not been read.
    pub(super) places: Option<Count>,
    pub(super) commands: Sender<Command>,
}

impl Updates {
    /// Waits until the engine has taken the first jobs, and gives its refusal if it has not. That
    /// error also comes as an update, so only a caller that must know early needs this.
    pub async fn accepted(&mut self) -> Result<(), HandleError> {
        poll_fn(|context| self.mailbox.poll_accepted(context)).await
    }

    /// Waits for the next update. None is lost if the future is dropped.
    pub async fn recv(&mut self) -> Option<Result<Update, HandleError>> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// As [`recv`](Self::recv), for a `Stream` of your runtime's.
    pub fn poll_recv(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Update, HandleError>>> {
        if self.is_over() {
            return Poll::Ready(None);
        }
        let outcome = ready!(self.mailbox.poll_update(context));
        match &outcome {
            Ok(update) => self.count(update),
            Err(_) => self.places = None,
        }
        Poll::Ready(Some(outcome))
    }

    /// The next update, if it has arrived. An error is left for a call that waits.
    pub fn try_recv(&mut self) -> Option<Update> {
        self.mailbox.take_update().inspect(|update| self.count(update))
    }

    /// Whether the stream has ended.
    pub fn is_over(&self) -> bool {
        self.places.as_ref().is_none_or(Count::is_zero)
    }

    /// Blocks until the end, and returns the answers in their order. They lack what has been read.
    pub fn wait(self) -> Result<Vec<Answer>, HandleError> {
        let (mut collector, mut answers) = (AnswerCollector::new(), Vec::new());
        for update in self {
            answers.extend(collector.push(update?.event));
        }
        answers.sort_by_key(|answer| answer.request);
        Ok(answers)
    }

    fn count(&mut self, update: &Update) {
        if let (Event::Finished { .. }, Some(places)) = (&update.event, &mut self.places) {
            places.subtract(1);
        }
    }
}

impl Iterator for Updates {
    type Item = Result<Update, HandleError>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(self.recv())
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        if !self.is_over() {
            let _ = self.commands.send(Command::Cancel(self.id));
        }
    }
}

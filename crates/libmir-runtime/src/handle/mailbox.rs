//! Carries one caller's updates from the engine's thread, which never waits for it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use super::error::HandleError;
use crate::engine::Event;

/// News of one of a stream's answers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// The answer's place among those of all the stream's jobs.
    pub index: usize,
    /// What happened to it.
    pub event: Event,
}

#[derive(Debug, Default)]
struct Contents {
    is_accepted: bool,
    updates: VecDeque<Update>,
    /// It follows the updates.
    error: Option<HandleError>,
    reader: Option<Waker>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Mailbox(Arc<Mutex<Contents>>);

impl Mailbox {
    pub fn accept(&self) {
        self.write(|contents| contents.is_accepted = true);
    }

    /// Returns how many updates are unread.
    pub fn push(&self, update: Update) -> usize {
        self.write(|contents| {
            contents.updates.push_back(update);
            contents.updates.len()
        })
    }

    /// The first error stays.
    pub fn fail(&self, error: HandleError) {
        self.write(|contents| contents.error = contents.error.take().or(Some(error)));
    }

    pub fn poll_accepted(&self, context: &mut Context) -> Poll<Result<(), HandleError>> {
        self.read(context, |contents| contents.is_accepted.then_some(()))
    }

    pub fn poll_update(&self, context: &mut Context) -> Poll<Result<Update, HandleError>> {
        self.read(context, |contents| contents.updates.pop_front())
    }

    pub fn take_update(&self) -> Option<Update> {
        self.lock().updates.pop_front()
    }

    fn write<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        let mut contents = self.lock();
        let (outcome, reader) = (change(&mut contents), contents.reader.take());
        drop(contents);
        reader.into_iter().for_each(Waker::wake);
        outcome
    }

    fn read<T>(
        &self,
        context: &mut Context,
        take: impl FnOnce(&mut Contents) -> Option<T>,
    ) -> Poll<Result<T, HandleError>> {
        let mut contents = self.lock();
        if let Some(outcome) = take(&mut contents).map(Ok).or(contents.error.clone().map(Err)) {
            return Poll::Ready(outcome);
        }
        contents.reader = Some(context.waker().clone());
        Poll::Pending
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

use std::sync::{Mutex, MutexGuard};

use super::{Event, Queue};
use crate::{Context, Result, lock};

/// Memory that one piece of device work uses at a time: a pinned buffer, or scratch.
///
/// Each use is ordered after the one before, so a single event stands for all of them. Dropping it
/// waits for that event.
#[derive(Debug)]
pub(crate) struct Fenced<T: ?Sized> {
    last_use: Event,
    last_queue: Mutex<Option<u64>>,
    memory: T,
}

impl<T> Fenced<T> {
    pub(crate) fn new(context: &Context, memory: T) -> Result<Self> {
        Ok(Self { last_use: Event::for_fence(context)?, last_queue: Mutex::new(None), memory })
    }
}

impl<T: ?Sized> Fenced<T> {
    pub(crate) fn memory(&self) -> &T {
        &self.memory
    }

    pub(crate) fn last_use(&self) -> &Event {
        &self.last_use
    }

    /// Waits for the last use, and lets no other be enqueued until `access` returns.
    pub(crate) fn while_idle<R>(&self, access: impl FnOnce() -> R) -> Result<R> {
        let _turn = lock(&self.last_queue);
        self.last_use.wait()?;
        Ok(access())
    }

    /// Orders `queue` after the last use, and keeps other threads out until the turn ends.
    pub(crate) fn take_turn<'a>(&'a self, queue: &'a Queue) -> Result<Turn<'a>> {
        let last_queue = lock(&self.last_queue);
        if last_queue.is_some_and(|last| last != queue.id()) {
            queue.raw().wait(self.last_use.raw())?;
        }
        Ok(Turn { last_use: &self.last_use, last_queue, queue })
    }
}

impl<T: ?Sized> Drop for Fenced<T> {
    fn drop(&mut self) {
        // This fails only on a poisoned device, which touches no memory.
        let _ = self.last_use.raw().synchronize();
    }
}

/// The right to enqueue work on fenced memory.
pub(crate) struct Turn<'a> {
    last_use: &'a Event,
    last_queue: MutexGuard<'a, Option<u64>>,
    queue: &'a Queue,
}

impl Turn<'_> {
    /// Makes the work enqueued during the turn the last use.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.queue.raw().record(self.last_use.raw())?;
        *self.last_queue = Some(self.queue.id());
        Ok(())
    }
}

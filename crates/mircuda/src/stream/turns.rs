use std::sync::{Arc, Mutex, MutexGuard};

use super::Stream;
use crate::order::Queue;
use crate::{Error, Result, lock};

/// Orders the work that shares some scratch memory, on whichever streams and in whichever graphs it
/// runs. Clones share the order.
///
/// It costs no event until the work moves to another stream.
#[derive(Clone, Debug, Default)]
pub struct Turns(Arc<Mutex<Option<Arc<Queue>>>>);

impl Turns {
    /// Work that has had no turn yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs what `enqueue` adds to `stream` after all earlier turns. Under capture, each launch of
    /// the graph is a turn. `enqueue` must take no other turn, which could wait for ever.
    pub fn take<T, E: From<Error>>(
        &self,
        stream: &Stream,
        enqueue: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if stream.record_in_graph(|graph| graph.keep_turns(self)) {
            return enqueue();
        }
        let _turn = self.begin(stream.queue())?;
        enqueue()
    }

    /// The turn lasts as long as the guard.
    pub(super) fn begin(&self, queue: &Arc<Queue>) -> Result<MutexGuard<'_, Option<Arc<Queue>>>> {
        let mut last = lock(&self.0);
        if let Some(other) = last.as_ref().filter(|last| !Arc::ptr_eq(last, queue)) {
            queue.raw().follow(other.raw())?;
        }
        *last = Some(queue.clone());
        Ok(last)
    }

    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

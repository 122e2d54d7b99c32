//! Redirects a thread's work into a graph.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use mircuda_sys as sys;

use super::graph::Resources;
use super::{Graph, Stream};
use crate::order::{IS_CAPTURING, Queue, refuse_in_capture};
use crate::{Error, Result};

thread_local! {
    // A scope always empties it. Without a destructor it stays usable from those of other locals.
    static RECORDING: ManuallyDrop<RefCell<Option<Recording>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

struct Recording {
    /// The queue whose work is redirected.
    queue: u64,
    /// The stream in capture mode, which no other thread can reach.
    private: sys::Stream,
    resources: Resources,
}

/// This thread's recording. Dropping it discards the work, after an error or during a panic.
struct Scope;

impl Scope {
    fn begin(queue: &Queue) -> Result<Self> {
        refuse_in_capture("another capture")?;
        let private = sys::Stream::new(queue.context().raw())?;
        private.begin_capture()?;
        let recording = Recording { queue: queue.id(), private, resources: Resources::default() };
        RECORDING.with(|slot| slot.replace(Some(recording)));
        IS_CAPTURING.set(true);
        Ok(Self)
    }

    fn end(&self) -> Option<Result<(sys::Graph, Resources)>> {
        IS_CAPTURING.set(false);
        let Recording { private, resources, .. } = RECORDING.with(|slot| slot.take())?;
        Some(private.end_capture().map(|graph| (graph, resources)).map_err(Error::from))
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.end();
    }
}

impl Stream {
    /// Records the work that `record` enqueues as a graph, without running it.
    ///
    /// While the closure runs, this thread's work on this stream and its clones goes into the graph.
    /// Other threads and other streams work as ever. Whatever a graph cannot replay is refused with
    /// [`Error::Capturing`]: allocating, waiting, touching pinned memory, events, graph launches and
    /// another capture. If the closure fails or panics, its work is discarded.
    pub fn capture<E: From<Error>>(
        &self,
        record: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Graph, E> {
        let scope = Scope::begin(&self.queue)?;
        record(self)?;
        let (graph, resources) = scope.end().expect("only its scope ends a recording")?;
        Ok(Graph::new(self.context(), graph, resources))
    }

    /// Gives `work` the driver's stream that this thread's work goes to.
    pub(crate) fn enqueue(&self, work: impl FnOnce(&sys::Stream) -> sys::Result<()>) -> Result<()> {
        Ok(self.with_recording(|recording| {
            work(recording.map_or(self.queue.raw(), |recording| &recording.private))
        })?)
    }

    /// Lets `keep` add to the graph being captured from this stream, and says whether there is one.
    pub(super) fn record_in_graph(&self, keep: impl FnOnce(&mut Resources)) -> bool {
        self.with_recording(|recording| recording.map(|it| keep(&mut it.resources)).is_some())
    }

    pub(super) fn is_captured(&self) -> bool {
        self.with_recording(|recording| recording.is_some())
    }

    /// The queue, for an operation that cannot go into a graph.
    pub(super) fn uncaptured(&self, operation: &'static str) -> Result<&Arc<Queue>> {
        if self.is_captured() { Err(Error::Capturing { operation }) } else { Ok(&self.queue) }
    }

    fn with_recording<R>(&self, inspect: impl FnOnce(Option<&mut Recording>) -> R) -> R {
        RECORDING.with(|slot| {
            inspect(
                slot.borrow_mut().as_mut().filter(|recording| recording.queue == self.queue.id()),
            )
        })
    }
}

//! Queues of device work, and graphs of it.

mod capture;
mod foreign;
mod graph;
mod overlap;
mod transfer;
mod turns;

use std::sync::Arc;

use bytemuck::Pod;
use mircuda_sys as sys;

pub use self::graph::Graph;
pub use self::turns::Turns;
use crate::order::{Event, Fenced, Queue, refuse_in_capture};
use crate::{Context, DeviceBuffer, Result};

/// A queue of device work that runs in order. Clones share the queue.
///
/// Its methods enqueue and return at once, unless they say that they wait.
#[derive(Clone, Debug)]
pub struct Stream {
    queue: Arc<Queue>,
    /// Tells the queue, which buffers also hold, that more work may come.
    _open: Arc<()>,
}

impl Stream {
    /// Creates a stream that never waits for CUDA's default stream.
    pub fn new(context: &Context) -> Result<Self> {
        let open = Arc::new(());
        Ok(Self { queue: Arc::new(Queue::new(context, &open)?), _open: open })
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        self.queue.context()
    }

    /// Waits for all of its work, then returns any fault that a kernel raised.
    pub fn synchronize(&self) -> Result<()> {
        refuse_in_capture("waiting for a stream")?;
        self.queue.raw().synchronize()?;
        self.context().take_fault()
    }

    /// Makes `event` stand for the work enqueued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.context().check_owns("event", event.context())?;
        event.check_recordable()?;
        Ok(self.uncaptured("recording an event")?.raw().record(event.raw())?)
    }

    /// Holds later work back until the work that `event` stands for now has ended. The host does
    /// not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.context().check_owns("event", event.context())?;
        Ok(self.uncaptured("waiting for an event")?.raw().wait(event.raw())?)
    }

    /// Holds later work back until all that is now enqueued has ended, on every other stream that
    /// has used `buffer`. The host does not wait.
    pub fn wait_for_uses<T: Pod>(&self, buffer: &DeviceBuffer<T>) -> Result<()> {
        self.context().check_owns("buffer", buffer.allocation().context())?;
        buffer.allocation().precede(self.uncaptured("waiting for other streams")?)
    }

    /// The device address of `buffer`, for a kernel's parameter struct.
    ///
    /// This counts as a use on this stream: the memory is freed only after the work that is enqueued
    /// here before the buffer is dropped, and a graph being captured keeps it alive. So take the
    /// address anew for each launch.
    pub fn pointer<T: Pod>(&self, buffer: &DeviceBuffer<T>) -> Result<*const T> {
        Ok(self.address(buffer)? as *const T)
    }

    /// The one way to a buffer's address, so that no use goes unrecorded.
    pub(crate) fn address<T: Pod>(&self, buffer: &DeviceBuffer<T>) -> Result<sys::DeviceAddress> {
        let allocation = buffer.allocation();
        self.context().check_owns("buffer", allocation.context())?;
        if !self.record_in_graph(|resources| resources.keep_allocation(allocation)) {
            allocation.use_on(&self.queue)?;
        }
        Ok(buffer.address())
    }

    /// Enqueues `work` after every earlier use of `resource`, as its latest use.
    pub(crate) fn enqueue_using<T: Send + Sync + 'static>(
        &self,
        resource: &Arc<Fenced<T>>,
        work: impl FnOnce(&sys::Stream) -> sys::Result<()>,
    ) -> Result<()> {
        if self.record_in_graph(|resources| resources.keep_fenced(resource)) {
            return self.enqueue(work);
        }
        let turn = resource.take_turn(&self.queue)?;
        work(self.queue.raw())?;
        turn.finish()
    }

    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }
}

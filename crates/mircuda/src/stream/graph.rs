use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use mircuda_sys as sys;

use super::fence::Turn;
use super::{Fenced, Stream, Turns, Written};
use crate::memory::Allocation;
use crate::{Context, Result, lock};

/// Work recorded by [`Stream::capture`], to be replayed with one call.
///
/// A launch reads and writes the recorded buffers as they are when it runs. The graph keeps them
/// alive, and may itself be dropped while it runs.
pub struct Graph {
    raw: Mutex<sys::Graph>,
    resources: Resources,
    context: Context,
}

impl Graph {
    pub(super) fn new(context: &Context, raw: sys::Graph, resources: Resources) -> Self {
        Self { raw: Mutex::new(raw), resources, context: context.clone() }
    }

    /// Enqueues the work on any stream of its context.
    ///
    /// Host access to a pinned buffer that it copies waits for this launch.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        stream.context().check_owns("graph", &self.context)?;
        let queue = stream.uncaptured("launching a graph")?;
        for allocation in self.resources.allocations.values() {
            allocation.use_on(queue)?;
        }
        let scratch = self.resources.turns.values().map(|turns| turns.begin(queue));
        let _scratch = scratch.collect::<Result<Vec<_>>>()?;
        let turns = self.resources.fenced.values().map(|fenced| fenced.take_turn(queue));
        let turns = turns.collect::<Result<Vec<_>>>()?;
        // SAFETY: all the memory that the capture used is alive, and now ordered around this launch.
        unsafe { lock(&self.raw).launch(queue.raw()) }?;
        turns.into_iter().try_for_each(Turn::finish)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let allocations = self.resources.allocations.len();
        formatter.debug_struct("Graph").field("allocations", &allocations).finish_non_exhaustive()
    }
}

/// The memory that a graph uses. Keys are host addresses: they drop repeats, and make all graphs
/// take their turns in one order, which cannot deadlock.
#[derive(Default)]
pub(super) struct Resources {
    allocations: BTreeMap<usize, Arc<Allocation>>,
    fenced: BTreeMap<usize, Arc<Fenced<dyn Send + Sync>>>,
    turns: BTreeMap<usize, Turns>,
    written: BTreeMap<usize, Written>,
    /// Whether the next kernel that is recorded starts only once all earlier ones have ended.
    pub(super) holds_next: bool,
}

impl Resources {
    pub(super) fn keep_allocation(&mut self, allocation: &Arc<Allocation>) {
        self.allocations.insert(Arc::as_ptr(allocation).addr(), allocation.clone());
    }

    pub(super) fn keep_turns(&mut self, turns: &Turns) {
        self.turns.insert(turns.address(), turns.clone());
    }

    /// What the kernels recorded so far may still be writing.
    pub(super) fn written(&mut self, allocation: &Arc<Allocation>) -> &mut Written {
        self.written.entry(Arc::as_ptr(allocation).addr()).or_default()
    }

    pub(super) fn keep_fenced<T: Send + Sync + 'static>(&mut self, fenced: &Arc<Fenced<T>>) {
        self.fenced.insert(Arc::as_ptr(fenced).addr(), fenced.clone());
    }
}

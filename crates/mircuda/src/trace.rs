//! The timeline of a thread's kernels.

use std::cell::Cell;
use std::time::Duration;

use mircuda_sys::cupti::Trace;

use crate::{Error, Result, Stream};

thread_local! {
    static LAUNCHES: Cell<usize> = const { Cell::new(0) };
    static TRACING: Cell<bool> = const { Cell::new(false) };
}

/// One run of a kernel. Times count from the start of the trace's earliest kernel.
///
/// Under dependent launch a kernel starts before the one ahead of it ends, so spans may overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelSpan {
    /// The kernel's symbol.
    pub name: String,
    /// When its first block started.
    pub start: Duration,
    /// When its last block ended.
    pub end: Duration,
}

/// Times the kernels that `work` enqueues on `stream` from this thread, those of graphs included,
/// and gives them in launch order. It waits for the stream before and after.
///
/// It needs CUPTI (`libcupti.so.13`), and is otherwise [`Error::MissingLibrary`]. Traces of several
/// threads take turns. Tracing slows a launch, but hardly a kernel, so trace a graph to see the
/// true gaps between short kernels.
pub fn trace_kernels<E: From<Error>>(
    stream: &Stream,
    work: impl FnOnce() -> Result<(), E>,
) -> Result<Vec<KernelSpan>, E> {
    let _scope = Scope::enter()?;
    stream.synchronize()?;
    let trace = Trace::begin().map_err(Error::from)?;
    work()?;
    stream.synchronize()?;
    let records = trace.finish().map_err(Error::from)?;

    let origin = records.iter().map(|record| record.start).min().unwrap_or(0);
    let since_origin = |time: u64| Duration::from_nanos(time.saturating_sub(origin));
    let spans = records.into_iter().map(|record| KernelSpan {
        name: record.name,
        start: since_origin(record.start),
        end: since_origin(record.end),
    });
    Ok(spans.collect())
}

/// How many times this thread has launched a [`TypedKernel`](crate::TypedKernel), into a stream or
/// a capture. Replaying a graph adds none.
///
/// The difference across an operation says which spans of a [trace](trace_kernels) are its own.
pub fn kernel_launches() -> usize {
    LAUNCHES.get()
}

pub(crate) fn count_launch() {
    LAUNCHES.set(LAUNCHES.get() + 1);
}

/// Marks this thread as tracing, since a second trace would wait for the first for ever.
struct Scope;

impl Scope {
    fn enter() -> Result<Self> {
        if TRACING.replace(true) {
            return Err(Error::invalid("trace", "this thread is already tracing"));
        }
        Ok(Self)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        TRACING.set(false);
    }
}

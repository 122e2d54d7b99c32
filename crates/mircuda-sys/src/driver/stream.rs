use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::{CUevent_flags, CUevent_st, CUstream_flags, CUstream_st};

use super::Context;
use super::api::NOT_READY;
use crate::library::{Handle, call};
use crate::{Error, Result};

/// A queue of device work that never waits for the default stream. Its work outlives it.
#[derive(Debug)]
pub struct Stream {
    pub(crate) context: &'static Context,
    pub(crate) raw: Handle<CUstream_st>,
}

impl Stream {
    /// Creates a stream.
    pub fn new(context: &'static Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the output is a live pointer.
        unsafe { call!(context, cuStreamCreate(&mut raw, flags)) }?;
        Ok(Self { context, raw: Handle(raw) })
    }

    /// The driver's `CUstream`.
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.0.cast()
    }

    /// Whether all of its work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        readiness(unsafe { call!(self.context, cuStreamQuery(self.raw.0)) })
    }

    /// Waits for all of its work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.context, cuStreamSynchronize(self.raw.0)) }
    }

    /// Makes `event` stand for the work enqueued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(self.context, cuEventRecord(event.raw.0, self.raw.0)) }
    }

    /// Holds later work back until the work that `event` stands for now has ended.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(self.context, cuStreamWaitEvent(self.raw.0, event.raw.0, 0)) }
    }

    /// Holds later work back until the work now on `other` has ended.
    pub fn follow(&self, other: &Self) -> Result<()> {
        let event = Event::new(other.context)?;
        other.record(&event)?;
        self.wait(&event)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and the driver lets pending work finish.
        let _ = unsafe { call!(self.context, cuStreamDestroy_v2(self.raw.0)) };
    }
}

/// A point in a stream. Until it is recorded it counts as reached.
#[derive(Debug)]
pub struct Event {
    context: &'static Context,
    raw: Handle<CUevent_st>,
}

impl Event {
    /// Creates an event that takes no timestamp.
    pub fn new(context: &'static Context) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Creates an event that takes a timestamp.
    pub fn timed(context: &'static Context) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &'static Context, flags: CUevent_flags) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the output is a live pointer.
        unsafe { call!(context, cuEventCreate(&mut raw, flags as u32)) }?;
        Ok(Self { context, raw: Handle(raw) })
    }

    /// Whether the stream has reached it.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is live.
        readiness(unsafe { call!(self.context, cuEventQuery(self.raw.0)) })
    }

    /// Spins until the stream has reached it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.context, cuEventSynchronize(self.raw.0)) }
    }

    /// The device time from `start` to this event, or zero if `start` came later.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let mut millis = 0.0;
        // SAFETY: the output and both handles are live.
        unsafe {
            call!(self.context, cuEventElapsedTime_v2(&mut millis, start.raw.0, self.raw.0))
        }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and the driver keeps what pending waits need.
        let _ = unsafe { call!(self.context, cuEventDestroy_v2(self.raw.0)) };
    }
}

fn readiness(query: Result<()>) -> Result<bool> {
    match query {
        Err(Error::Call { code: NOT_READY, .. }) => Ok(false),
        query => query.map(|()| true),
    }
}

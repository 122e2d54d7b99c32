use std::sync::Arc;
use std::time::Duration;

use mircuda_sys as sys;

use super::refuse_in_capture;
use crate::{Context, Error, Result};

/// A point in a stream, set by [`Stream::record`](crate::Stream::record). Until then it counts as
/// reached. Clones share the point.
#[derive(Clone, Debug)]
pub struct Event(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: sys::Event,
    context: Context,
    purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Purpose {
    Ordering,
    Timing,
    /// It guards memory, so callers may watch it but not move it.
    Fence,
}

impl Event {
    /// Creates an event for ordering work, which is the cheaper kind.
    pub fn new(context: &Context) -> Result<Self> {
        Self::create(context, Purpose::Ordering)
    }

    /// Creates an event that also notes the time, for [`elapsed_since`](Self::elapsed_since).
    pub fn timed(context: &Context) -> Result<Self> {
        Self::create(context, Purpose::Timing)
    }

    pub(crate) fn for_fence(context: &Context) -> Result<Self> {
        Self::create(context, Purpose::Fence)
    }

    fn create(context: &Context, purpose: Purpose) -> Result<Self> {
        let raw = match purpose {
            Purpose::Timing => sys::Event::timed(context.raw())?,
            Purpose::Ordering | Purpose::Fence => sys::Event::new(context.raw())?,
        };
        Ok(Self(Arc::new(Inner { raw, context: context.clone(), purpose })))
    }

    /// Whether the work before it has ended. This neither waits nor takes a fault.
    pub fn is_done(&self) -> Result<bool> {
        Ok(self.raw().is_done()?)
    }

    /// Spins until the work before it has ended, then returns any fault that a kernel raised.
    pub fn synchronize(&self) -> Result<()> {
        self.wait()?;
        self.context().take_fault()
    }

    /// Waits for both events, and gives the device time between them. Both must be
    /// [`timed`](Self::timed) and recorded.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        self.context().check_owns("event", start.context())?;
        for event in [start, self] {
            if event.0.purpose != Purpose::Timing {
                return Err(Error::invalid("event", "only those from Event::timed note the time"));
            }
            event.wait()?;
        }
        Ok(self.raw().elapsed_since(start.raw())?)
    }

    /// Spins until the work before it has ended, and leaves a fault for the next read-back.
    pub(crate) fn wait(&self) -> Result<()> {
        refuse_in_capture("waiting for the device")?;
        Ok(self.raw().synchronize()?)
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn raw(&self) -> &sys::Event {
        &self.0.raw
    }

    pub(crate) fn check_recordable(&self) -> Result<()> {
        if self.0.purpose == Purpose::Fence {
            return Err(Error::invalid("event", "that of a copy cannot be recorded again"));
        }
        Ok(())
    }
}

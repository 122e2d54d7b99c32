use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use mircuda_sys as sys;

use crate::{Context, Result};

/// The driver's stream behind a [`Stream`](crate::Stream). It is never in capture mode, so any
/// thread may order other work after it.
#[derive(Debug)]
pub(crate) struct Queue {
    raw: sys::Stream,
    context: Context,
    id: u64,
    open: Weak<()>,
}

impl Queue {
    /// The queue counts as open while `open` lives.
    pub(super) fn new(context: &Context, open: &Arc<()>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            raw: sys::Stream::new(context.raw())?,
            context: context.clone(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            open: Arc::downgrade(open),
        })
    }

    pub(crate) fn raw(&self) -> &sys::Stream {
        &self.raw
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// A number that no other queue of the process has or will have.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Whether its work has ended and no more can come.
    pub(crate) fn is_retired(&self) -> bool {
        self.open.strong_count() == 0 && self.raw.is_idle() == Ok(true)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.context.outlive(&self.raw);
    }
}

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use mircuda_sys as sys;

use crate::{Context, Result, lock};

/// The driver's stream behind a [`Stream`](crate::Stream). It is never in capture mode, so any
/// thread may order other work after it.
#[derive(Debug)]
pub(crate) struct Queue {
    raw: sys::Stream,
    context: Context,
    id: u64,
    open: Weak<()>,
    is_lent: AtomicBool,
    holds_next: Mutex<bool>,
}

impl Queue {
    /// The queue counts as open while `open` lives.
    pub(crate) fn new(context: &Context, open: &Arc<()>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            raw: sys::Stream::new(context.raw())?,
            context: context.clone(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            open: Arc::downgrade(open),
            is_lent: AtomicBool::new(false),
            holds_next: Mutex::new(false),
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

    /// Notes that another library may enqueue on it from now on.
    pub(crate) fn lend(&self) -> &sys::Stream {
        self.is_lent.store(true, Ordering::Relaxed);
        &self.raw
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.is_lent.load(Ordering::Relaxed)
    }

    /// Whether its next kernel starts only once all earlier ones have ended.
    pub(crate) fn holds_next(&self) -> MutexGuard<'_, bool> {
        lock(&self.holds_next)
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

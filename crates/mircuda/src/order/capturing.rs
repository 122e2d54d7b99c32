use std::cell::Cell;

use crate::{Error, Result};

thread_local! {
    /// Whether this thread is capturing any stream.
    pub(crate) static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

/// Refuses an operation that a graph could not replay, if this thread is capturing.
pub(crate) fn refuse_in_capture(operation: &'static str) -> Result<()> {
    if IS_CAPTURING.get() { Err(Error::Capturing { operation }) } else { Ok(()) }
}

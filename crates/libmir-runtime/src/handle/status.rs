//! What callers can see of the engine without waiting for its thread.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::error::HandleError;
use crate::engine::Statistics;

#[derive(Debug, Default)]
pub(super) struct Status {
    pub statistics: Statistics,
    pub failure: Option<HandleError>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    pub fn lock(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

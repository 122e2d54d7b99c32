//! Bounds the memory that all requests together hold in one stage.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::error::{Error, Result};

/// A request must leave as much of it free as it holds. So large requests never use it up, and what
/// they leave is enough for smaller ones.
#[derive(Clone)]
pub struct Budget {
    /// What the memory holds, in the plural.
    contents: &'static str,
    total: usize,
    free: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(contents: &'static str, total: usize) -> Self {
        Self { contents, total, free: Arc::new(total.into()) }
    }

    pub fn empty_share(&self) -> Share {
        Share { budget: self.clone(), bytes: 0 }
    }

    /// Refuses what a request could not hold even alone.
    pub fn check(&self, bytes: usize) -> Result<()> {
        let (contents, limit) = (self.contents, self.total / 2);
        if bytes <= limit {
            return Ok(());
        }
        let message = format!("the request's {contents} take more than the limit of {limit} bytes");
        Err(Error::bad_request(message))
    }
}

/// One request's part of a budget, which it gives back when it is dropped.
pub struct Share {
    budget: Budget,
    bytes: usize,
}

impl Share {
    pub fn grow(&mut self, more: usize) -> Result<()> {
        let (Budget { contents, free, .. }, bytes) = (&self.budget, self.bytes + more);
        self.budget.check(bytes)?;
        let take = |free: usize| free.checked_sub(more).filter(|&left| left >= bytes);
        free.try_update(SeqCst, SeqCst, take)
            .map_err(|_| Error::busy(format_args!("the memory for {contents} is full")))?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.free.fetch_add(self.bytes, SeqCst);
    }
}

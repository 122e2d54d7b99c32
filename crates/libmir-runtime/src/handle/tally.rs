//! Counts that go down by themselves, on every path on which their owner goes away.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// The sum of some [`Count`]s.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally(Arc<AtomicUsize>);

impl Tally {
    pub fn total(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn add(&self, count: usize) -> Count {
        self.0.fetch_add(count, SeqCst);
        Count { tally: self.clone(), count }
    }
}

#[derive(Debug)]
pub(super) struct Count {
    tally: Tally,
    count: usize,
}

impl Count {
    /// Changes it, unless it would take the total past `limit`.
    pub fn resize(&mut self, count: usize, limit: usize) -> bool {
        let resized = |total: usize| (total - self.count).checked_add(count);
        let within = |total| resized(total).filter(|&total| total <= limit);
        let has_room = self.tally.0.try_update(SeqCst, SeqCst, within).is_ok();
        if has_room {
            self.count = count;
        }
        has_room
    }

    pub fn subtract(&mut self, count: usize) {
        self.count -= count;
        self.tally.0.fetch_sub(count, SeqCst);
    }

    pub fn is_zero(&self) -> bool {
        self.count == 0
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        self.subtract(self.count);
    }
}

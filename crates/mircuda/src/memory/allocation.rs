use std::sync::{Arc, Mutex};

use mircuda_sys as sys;

use super::MemoryPool;
use crate::stream::Queue;
use crate::{Context, Result, lock};

/// The memory that a buffer, its views and the graphs that recorded it share.
///
/// It knows which queues have used it, but records no event for a use. On one stream that costs an
/// uncontended lock; events come in only when a second stream does.
#[derive(Debug)]
pub(crate) struct Allocation {
    address: sys::DeviceAddress,
    bytes: usize,
    pool: MemoryPool,
    uses: Mutex<Uses>,
}

#[derive(Debug)]
struct Uses {
    /// The queue that allocated the memory, or zeroed it last.
    origin: Arc<Queue>,
    others: Vec<User>,
}

#[derive(Debug)]
struct User {
    queue: Arc<Queue>,
    follows_origin: bool,
}

impl Allocation {
    /// Allocates uninitialized memory on `queue`.
    pub(super) fn new(pool: &MemoryPool, queue: &Arc<Queue>, bytes: usize) -> Result<Self> {
        let address = if bytes == 0 { 0 } else { pool.acquire(queue.raw(), bytes)? };
        let uses = Mutex::new(Uses { origin: queue.clone(), others: Vec::new() });
        Ok(Self { address, bytes, pool: pool.clone(), uses })
    }

    pub(super) fn address(&self) -> sys::DeviceAddress {
        self.address
    }

    pub(crate) fn context(&self) -> &Context {
        self.pool.context()
    }

    /// Notes that `queue` is about to use the memory, and orders it after the initialization.
    pub(crate) fn use_on(&self, queue: &Arc<Queue>) -> Result<()> {
        lock(&self.uses).add(queue)
    }

    /// Notes that `queue` has initialized the memory anew, so that other queues follow it.
    pub(crate) fn initialized_on(&self, queue: &Arc<Queue>) -> Result<()> {
        let mut uses = lock(&self.uses);
        uses.add(queue)?;
        let Uses { origin, others } = &mut *uses;
        for user in others {
            user.follows_origin = false;
            if Arc::ptr_eq(&user.queue, queue) {
                std::mem::swap(&mut user.queue, origin);
            }
        }
        Ok(())
    }

    fn free(&self) -> Result<()> {
        let uses = lock(&self.uses);
        let mut stream = uses.origin.raw();
        if !uses.others.is_empty() {
            // Joining on a stream of the pool's keeps the users from waiting for each other.
            stream = self.pool.reclaimer();
            stream.follow(uses.origin.raw())?;
            uses.others.iter().try_for_each(|user| stream.follow(user.queue.raw()))?;
        }
        // SAFETY: nothing refers to the memory any more, and `stream` follows all its users.
        unsafe { self.pool.release(stream, self.address, self.bytes) }
    }
}

impl Uses {
    fn add(&mut self, queue: &Arc<Queue>) -> Result<()> {
        if Arc::ptr_eq(&self.origin, queue) {
            return Ok(());
        }
        match self.others.iter_mut().find(|user| Arc::ptr_eq(&user.queue, queue)) {
            Some(user) if user.follows_origin => {}
            Some(user) => {
                queue.raw().follow(self.origin.raw())?;
                user.follows_origin = true;
            }
            None => {
                queue.raw().follow(self.origin.raw())?;
                // Long-lived weights must not collect every stream that ever read them.
                self.others.retain(|user| !user.queue.is_retired());
                self.others.push(User { queue: queue.clone(), follows_origin: true });
            }
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes > 0
            && let Err(error) = self.free()
        {
            tracing::debug!(%error, self.bytes, "device memory was not freed");
        }
    }
}

use std::any::Any;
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
    owner: Owner,
    uses: Mutex<Uses>,
}

#[derive(Debug)]
enum Owner {
    Pool(MemoryPool),
    /// Another library frees the memory when `_keeper` is dropped. The lock only makes it `Sync`.
    Foreign {
        context: Context,
        _keeper: Mutex<Box<dyn Any + Send>>,
    },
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
        Ok(Self::owned_by(Owner::Pool(pool.clone()), queue, address, bytes))
    }

    /// Memory that stays valid as long as `keeper`, and is ready on `queue`.
    pub(super) fn foreign(
        keeper: Box<dyn Any + Send>,
        queue: &Arc<Queue>,
        address: sys::DeviceAddress,
        bytes: usize,
    ) -> Self {
        let owner = Owner::Foreign { context: queue.context().clone(), _keeper: keeper.into() };
        Self::owned_by(owner, queue, address, bytes)
    }

    fn owned_by(
        owner: Owner,
        queue: &Arc<Queue>,
        address: sys::DeviceAddress,
        bytes: usize,
    ) -> Self {
        let uses = Mutex::new(Uses { origin: queue.clone(), others: Vec::new() });
        Self { address, bytes, owner, uses }
    }

    pub(super) fn address(&self) -> sys::DeviceAddress {
        self.address
    }

    pub(crate) fn context(&self) -> &Context {
        match &self.owner {
            Owner::Pool(pool) => pool.context(),
            Owner::Foreign { context, .. } => context,
        }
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
        let Owner::Pool(pool) = &self.owner else {
            // Another library knows nothing of these queues, so the host waits for them.
            return Ok(uses.streams().try_for_each(sys::Stream::synchronize)?);
        };
        let mut stream = uses.origin.raw();
        if !uses.others.is_empty() {
            // Joining on a stream of the pool's keeps the users from waiting for each other.
            stream = pool.reclaimer();
            uses.streams().try_for_each(|user| stream.follow(user))?;
        }
        // SAFETY: nothing refers to the memory any more, and `stream` follows all its users.
        unsafe { pool.release(stream, self.address, self.bytes) }
    }
}

impl Uses {
    fn streams(&self) -> impl Iterator<Item = &sys::Stream> {
        let others = self.others.iter().map(|user| &user.queue);
        [&self.origin].into_iter().chain(others).map(|queue| queue.raw())
    }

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

//! Bounds the threads and the memory of work that blocks.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::available_parallelism;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};

/// Each lane takes work that is this many times larger than that of the lane before.
const LANE_RATIO: u32 = 16;

/// Small work is as quick as handing a turn on, so its lane has this many times the threads.
const SMALL_THREADS: u32 = 4;

/// The workers for each kind of work. Kinds differ too much in speed to share a queue.
#[derive(Clone)]
pub struct Pools {
    /// Parses, writes and copies. Sizes are in bytes.
    pub bytes: Workers,
    /// Renders templates and tokenizes, which takes up to 200 bytes for each byte of text.
    pub text: Workers,
    /// Decodes and resizes, which takes up to 11 bytes for each pixel.
    pub pixels: Workers,
}

impl Pools {
    pub fn new() -> Self {
        let cores = available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = (cores / 2).clamp(2, 16) as u32;
        Self {
            bytes: Workers::new(threads, 16 << 20),
            text: Workers::new(threads, 4 << 20),
            pixels: Workers::new(threads, 64 << 20),
        }
    }
}

/// Small, medium and large work each queue in a lane of their own, so none waits behind work that
/// is far larger.
#[derive(Clone)]
pub struct Workers {
    threads: u32,
    /// The size of all that runs in a lane at once. Larger work has its lane to itself.
    capacity: u32,
    /// For large, medium and small work.
    lanes: [Arc<Semaphore>; 3],
}

impl Workers {
    fn new(threads: u32, capacity: u32) -> Self {
        Self { threads, capacity, lanes: [capacity as usize; 3].map(Semaphore::new).map(Arc::new) }
    }

    /// Waits for a turn. If the client leaves before then, the work is never done.
    pub async fn run<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let size = size.clamp(1, self.capacity as usize) as u32;
        let (lane, threads) = match (self.capacity / size).ilog(LANE_RATIO) {
            lane @ (0 | 1) => (lane as usize, self.threads),
            _ => (2, self.threads * SMALL_THREADS),
        };
        let weight = size.max(self.capacity / threads);
        let turn = self.lanes[lane].clone().acquire_many_owned(weight);
        let turn = turn.await.map_err(Error::internal)?;
        let task = spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        task.await.map_err(Error::internal)?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::sync::{Arc, RwLock};

    use futures_util::FutureExt;
    use futures_util::future::{join_all, maybe_done};

    use super::Workers;

    #[test]
    fn small_work_passes_large_work_of_which_little_runs_at_once() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let _context = runtime.enter();
        let workers = Workers::new(4, 1 << 16);
        let (gate, started) = (Arc::new(RwLock::new(())), Arc::new(AtomicUsize::new(0)));
        let closed = gate.write().unwrap();
        // Two of the large ones fill their lane, and four of the medium ones theirs.
        let stuck = [1 << 15, 1 << 12].repeat(8).into_iter().map(|size| {
            let (gate, started) = (gate.clone(), started.clone());
            workers.run(size, move || Ok((started.fetch_add(1, SeqCst), gate.read().is_ok())))
        });
        let mut stuck = Box::pin(maybe_done(join_all(stuck)));
        assert!(stuck.as_mut().now_or_never().is_none());

        runtime.block_on(workers.run(1 << 8, || Ok(()))).unwrap();
        drop(stuck);
        drop((closed, _context));
        while Arc::strong_count(&started) > 1 {
            std::thread::yield_now();
        }
        assert_eq!(started.load(SeqCst), 2 + 4);
    }
}

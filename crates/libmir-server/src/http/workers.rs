//! Bounds the threads and the memory of work that blocks.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};

pub struct Workers(Arc<Semaphore>);

impl Workers {
    pub fn new(count: usize) -> Self {
        Self(Semaphore::new(count).into())
    }

    /// Waits for a turn. If the client leaves before then, the work is never done.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.0.clone().acquire_owned().await.map_err(Error::internal)?;
        let task = spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        task.await.map_err(Error::internal)?
    }
}

//! Shares scratch among prepared linear layers, which would each take up to 32 MiB.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use mircuda::{MemoryPool, Stream};
use mircuda_ops::LinearScratch;

use crate::error::Result;

pub(crate) type SharedScratch = Arc<Mutex<LinearScratch>>;

/// One scratch of each size, for as long as a layer uses it. A larger one would allow other splits,
/// and a layer's bits would then depend on what else was prepared.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scratches(Arc<Mutex<BTreeMap<usize, Weak<Mutex<LinearScratch>>>>>);

impl Scratches {
    pub fn for_rows(
        &self,
        pool: &MemoryPool,
        stream: &Stream,
        rows: usize,
    ) -> Result<SharedScratch> {
        let mut sizes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = sizes.entry(LinearScratch::bytes(rows, 0)).or_default();
        if let Some(scratch) = known.upgrade() {
            return Ok(scratch);
        }
        let scratch = LinearScratch::new(pool, stream, rows, 0)?;
        let scratch = Arc::new(Mutex::new(scratch));
        *known = Arc::downgrade(&scratch);
        Ok(scratch)
    }
}

//! Moves keys and values into and out of a session.

use bytemuck::Pod;
use mircuda::DeviceBuffer;

use super::state::CudaModelSession;
use crate::error::Result;
use crate::prepared::PagedKvCache;

impl CudaModelSession {
    /// The device memory of the KV pool, with its token ids.
    pub fn kv_bytes(&self) -> usize {
        self.runner.kv.bytes()
    }

    /// The size of an exported block.
    pub fn block_bytes(&self) -> usize {
        self.kv_bytes() / self.limits.block_count()
    }

    /// Enqueues a copy of a block, with its token ids, into `target`, of [`block_bytes`](Self::block_bytes).
    ///
    /// To move a sequence to another session of the model, with the same page size and KV element, have
    /// that one's cache manager [adopt](libmir_runtime::kv::CacheManager::adopt) its table.
    pub fn export_block<T: Pod>(&self, block: u32, target: &mut DeviceBuffer<T>) -> Result<()> {
        for [own, mut exported] in self.runner.kv.pieces(block, &target.cast()?)? {
            self.stream.copy(&own, &mut exported)?;
        }
        Ok(())
    }

    /// Enqueues a copy of an exported block over `block`.
    pub fn import_block<T: Pod>(&mut self, block: u32, source: &DeviceBuffer<T>) -> Result<()> {
        self.stream.wait_for_uses(source)?;
        for [mut own, exported] in self.runner.kv.pieces(block, &source.cast()?)? {
            self.stream.copy(&exported, &mut own)?;
        }
        Ok(())
    }

    /// Each attention layer's part of the whole pages, for the single operations, or to copy, export or import it.
    pub fn caches_mut(&mut self) -> &mut [PagedKvCache] {
        &mut self.runner.kv.caches
    }

    /// The token in each slot of the whole pages, `[page_count, page_size]`, which penalties read. To
    /// export or import a page with its history, copy its part of this too.
    pub fn token_ids_mut(&mut self) -> Result<DeviceBuffer<u32>> {
        Ok(self.runner.kv.token_ids()?.view(..self.limits.page_count * self.limits.page_size)?)
    }
}

use bytemuck::Pod;
use libmir_runtime::kv::KvStorageSpec;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Batch, Fp8Coding, KvLayout, KvPages, KvWrite};

use crate::{CudaBackend, Result};

pub(crate) fn kv_layout(spec: KvStorageSpec) -> Result<KvLayout> {
    let layout = KvLayout::new(
        spec.page_size(),
        spec.page_count(),
        spec.kv_heads(),
        spec.key_size(),
        spec.value_size(),
    )?;
    Ok(layout.with_element(spec.element())?)
}

/// One layer's KV pages. The caller hands out their numbers.
///
/// An exported page is its keys `[kv_heads, page_size, key_size]`, and then its values likewise,
/// in the cache's element type and [coding](KvPages::coding). Its buffer may have any type, but must have
/// a page's bytes.
#[derive(Debug)]
pub struct PagedKvCache {
    stream: Stream,
    layer: usize,
    spec: KvStorageSpec,
    pages: KvPages,
    write: KvWrite,
}

impl PagedKvCache {
    /// `pages` have the geometry of `spec`.
    pub(crate) fn new(
        backend: &CudaBackend,
        layer: usize,
        spec: KvStorageSpec,
        pages: KvPages,
    ) -> Result<Self> {
        let write = KvWrite::compile(backend.compiler(), pages.layout())?;
        Ok(Self { stream: backend.stream().clone(), layer, spec, pages, write })
    }

    /// Gives FP8 pages scales, or spread keys. Every operation on them follows that.
    pub fn with_coding(self, coding: Fp8Coding) -> Result<Self> {
        Ok(Self { pages: self.pages.with_coding(coding)?, ..self })
    }

    /// The layer that it was prepared for.
    pub fn layer(&self) -> usize {
        self.layer
    }

    /// Its geometry.
    pub fn spec(&self) -> KvStorageSpec {
        self.spec
    }

    /// Its pages, for the general operations.
    pub fn pages(&self) -> &KvPages {
        &self.pages
    }

    /// Its pages, for the general operations that write them.
    pub fn pages_mut(&mut self) -> &mut KvPages {
        &mut self.pages
    }

    /// Enqueues the write of a batch's new `keys` `[rows, kv_heads, key_size]`, and `values`.
    pub fn write(
        &mut self,
        keys: &DeviceBuffer<bf16>,
        values: &DeviceBuffer<bf16>,
        batch: &impl AsRef<Batch>,
    ) -> Result<()> {
        Ok(self.write.execute(&self.stream, keys, values, batch.as_ref(), &mut self.pages)?)
    }

    /// Enqueues a copy of page `from` over page `to`.
    pub fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        Ok(self.pages.copy_page(&self.stream, from, to)?)
    }

    /// Enqueues a copy of `page` into `target`.
    pub fn export_page<T: Pod>(&self, page: u32, target: &mut DeviceBuffer<T>) -> Result<()> {
        Ok(self.pages.export_page(&self.stream, page, target)?)
    }

    /// Enqueues a copy of an exported page over `page`.
    pub fn import_page<T: Pod>(&mut self, page: u32, source: &DeviceBuffer<T>) -> Result<()> {
        Ok(self.pages.import_page(&self.stream, page, source)?)
    }
}

impl CudaBackend {
    /// Allocates the KV pages of layer `layer`.
    pub fn prepare_paged_kv(&self, layer: usize, spec: KvStorageSpec) -> Result<PagedKvCache> {
        let layout = kv_layout(spec)?;
        self.check_room(spec.bytes())?;
        PagedKvCache::new(self, layer, spec, KvPages::allocate(self.pool(), self.stream(), layout)?)
    }
}

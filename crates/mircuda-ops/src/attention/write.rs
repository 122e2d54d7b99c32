use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use super::{Batch, HeadTransform, KvLayout, KvPages};
use crate::check::Operand;
use crate::{Result, embedded, params};

cuda_export!(AppendKernel = "append_64"(params: params::AppendParams));

/// Stores a step's keys and values in their pages, rounded to the cache's format.
///
/// A page outside the cache is not written, and makes the next synchronization fail.
#[derive(Clone, Debug)]
pub struct KvWrite {
    kernel: TypedKernel<AppendKernel>,
    layout: KvLayout,
}

impl KvWrite {
    /// Loads the kernel for caches of `layout`.
    pub fn compile(compiler: &Compiler, layout: KvLayout) -> Result<Self> {
        let symbol = format!("append_{}", layout.kernel_size());
        Ok(Self { kernel: embedded::load_dependent(compiler, &embedded::APPEND, &symbol)?, layout })
    }

    /// Enqueues the write of `keys` `[rows, heads, key_size]`, and of `values` likewise.
    pub fn execute(
        &self,
        stream: &Stream,
        keys: &DeviceBuffer<bf16>,
        values: &DeviceBuffer<bf16>,
        batch: &Batch,
        cache: &mut KvPages,
    ) -> Result<()> {
        let layout = self.layout;
        cache.note_write();
        // Only the pages of the new rows are touched, which is what a window of 1 reaches.
        let (pages, batch) = cache.params(stream, layout, batch, Some(1))?;
        let (key_stride, value_stride) =
            (layout.heads * layout.key_size, layout.heads * layout.value_size);
        Operand("keys", keys).has_shape(batch.rows, key_stride)?.is_aligned()?;
        Operand("values", values).has_shape(batch.rows, value_stride)?.is_aligned()?;
        let heads = params::Heads {
            keys: stream.pointer(keys)?,
            values: stream.pointer(values)?,
            key_stride,
            value_stride,
            ..HeadTransform::default().without_rows(stream, layout)?
        };
        let heads = cache.encode(stream, heads)?;
        // SAFETY: there are no queries, and the keys and values were just checked.
        unsafe { self.launch(stream, params::AppendParams { heads, cache: pages, batch }) }
    }

    /// # Safety
    ///
    /// The cache must have this operation's layout and be borrowed mutably. The heads must have a
    /// row for each of the batch's, aligned to 16 bytes.
    pub(super) unsafe fn launch(
        &self,
        stream: &Stream,
        params: params::AppendParams,
    ) -> Result<()> {
        let config = embedded::blocks(params.batch.rows, self.layout.kernel_size(), 0);
        // SAFETY: block r touches row r. A batch lists a page for each of its positions, and the
        // kernel bounds the page numbers.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}

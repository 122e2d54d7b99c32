use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use super::{HeadTransform, KvLayout};
use crate::check::MAX_HEAD_SIZE;
use crate::check::{self, Operand};
use crate::{PatchGrid, Result, embedded, params};

cuda_export!(GridKernel = "rotate_grid"(params: params::GridRotationParams));

/// Applies a [`HeadTransform`] to the heads of an image's patches, with a rotation in two dimensions.
///
/// Each half of a head turns as a head of its own would: the first by the patch's column, and the
/// second by its row. In a whole rotation the halves turn with each other: the first pairs by the row, and
/// the others by the column. The transform's table must have a frequency for each pair of one half.
#[derive(Clone, Debug)]
pub struct GridRotation {
    kernel: TypedKernel<GridKernel>,
    layout: KvLayout,
    query_heads: u32,
    is_whole: bool,
}

impl GridRotation {
    /// Loads the kernel for `query_heads` beside the heads of `layout`, all of one size.
    pub fn compile(compiler: &Compiler, layout: KvLayout, query_heads: usize) -> Result<Self> {
        let KvLayout { key_size, value_size, .. } = layout;
        check::require(value_size == key_size, "the size of a value", value_size, key_size)?;
        check::count("the width of a row of heads", query_heads.saturating_mul(MAX_HEAD_SIZE))?;
        let kernel = embedded::load_dependent(compiler, &embedded::VISION, "rotate_grid")?;
        Ok(Self { kernel, layout, query_heads: query_heads as u32, is_whole: false })
    }

    /// Sets whether the rotation is whole.
    #[must_use]
    pub fn with_whole(self, is_whole: bool) -> Self {
        Self { is_whole, ..self }
    }

    /// Enqueues the transform, in place, of each patch's queries, then keys, then values.
    pub fn execute(
        &self,
        stream: &Stream,
        grid: PatchGrid,
        transform: &HeadTransform,
        projections: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let Self { layout, query_heads, .. } = *self;
        let heads =
            transform.fused(stream, stream.pointer_mut(projections)?, query_heads, layout)?;
        let (pairs, quarter) = (heads.rotation.pairs, layout.key_size / 4);
        check::require(pairs == quarter, "the number of RoPE frequencies", pairs, quarter)?;
        let by_head = transform.whole_norms(stream, heads, layout)?.is_none();
        check::require(by_head, "a norm", "one of all heads", "one of each")?;
        Operand("projections", projections)
            .has_shape(grid.patches(), heads.query_stride)?
            .is_aligned()?;
        let params = params::GridRotationParams {
            heads,
            kv_heads: layout.heads,
            head_size: layout.key_size,
            columns: grid.columns,
            is_whole: self.is_whole.into(),
        };
        // SAFETY: block p touches row p, whose heads are whole chunks of at most 512 elements. The
        // norms and the table have the head's size.
        Ok(unsafe {
            self.kernel.launch(stream, embedded::blocks(grid.patches(), 256, 0), (params,))
        }?)
    }
}

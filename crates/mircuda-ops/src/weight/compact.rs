//! Packs BF16 weights into 12 bits: see `kernels/include/compact.cuh`.

use mircuda::{Compiler, MemoryPool, Stream, cuda_export};

use super::Weight;
use super::packing::{BLOCK_COLUMNS, BLOCK_ROWS};
use crate::{Result, embedded, params};

cuda_export!(CompactKernel = "compact_blocks"(params: params::CompactParams));

const BLOCK_WARPS: u32 = 8;

impl Weight {
    /// The same BF16 values, bit for bit, in 12¼ bits each, so that products of few rows read a quarter
    /// less. It needs room for both forms, and waits for the stream.
    ///
    /// A weight stays as it is if it is quantized, if its rows are no multiple of 64 long, or if too many
    /// values lie far below their neighbours: more than 8 of 16 × 64, by a factor of about 2¹⁵.
    /// [`WeightLayout::is_compact`](crate::WeightLayout::is_compact) tells which happened.
    pub fn compacted(
        self,
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
    ) -> Result<Self> {
        // Padding rows would have no bias, and would move the matrices that follow.
        let can_pad = self.layout.matrices() == 1 && self.bias.is_none();
        let layout = self.layout.compacted().filter(|layout| {
            (can_pad || layout.total_rows() == self.layout.total_rows())
                && self.values.is_aligned_to(4)
        });
        let Some(layout) = layout else { return Ok(self) };
        let [values, records, _] = layout.lengths();
        let (mut values, mut records) =
            (pool.allocate(stream, values)?, pool.allocate(stream, records)?);
        let mut overflows = pool.allocate::<u32>(stream, 1)?;
        let params = params::CompactParams {
            source: self.params(stream)?,
            target: params::Matrix {
                values: stream.pointer_mut::<u8>(&mut values)?.cast_const().cast(),
                records: stream.pointer_mut(&mut records)?,
                ..layout.matrix(layout.packing())
            },
            overflows: stream.pointer_mut(&mut overflows)?,
        };
        let blocks = layout.total_rows() / BLOCK_ROWS * (layout.columns() / BLOCK_COLUMNS);
        let config = embedded::blocks(blocks.div_ceil(BLOCK_WARPS), BLOCK_WARPS * 32, 0);
        let kernel = compiler.load(&embedded::COMPACT)?.kernel::<CompactKernel>()?;
        // SAFETY: a warp reads one block of the source, as far as that has rows, and writes its words and
        // its record in buffers of the layout's lengths.
        unsafe { kernel.launch(stream, config, (params,)) }?;
        let fits = stream.read(&overflows)? == [0];
        Ok(if fits { Self { layout, values, records: Some(records), ..self } } else { self })
    }
}

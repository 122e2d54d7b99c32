use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{Result, Weight, images, params};

cuda_export!(EmbedKernel = "embed"(params: params::EmbeddingParams));

/// The operands of [`Embedding::execute`].
#[derive(Debug)]
pub struct EmbeddingOperands<'a> {
    /// One token for each output row.
    pub tokens: &'a DeviceBuffer<u32>,
    /// The tokens that [`Embedding::sampled`] refers to.
    pub sampled: Option<&'a DeviceBuffer<u32>>,
    /// One row for each token of the vocabulary.
    pub table: &'a Weight,
    /// Multiplies each row.
    pub scale: f32,
    /// `[tokens, features]`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Looks up rows by numbers that live on the device.
///
/// A number past the last row gives a row of NaN and makes the next synchronization fail.
/// [`NO_TOKEN`](crate::NO_TOKEN) gives the NaN alone, so that one failed row spares its batch.
#[derive(Clone, Debug)]
pub struct Embedding {
    kernel: TypedKernel<EmbedKernel>,
}

impl Embedding {
    /// Loads the kernel, which serves every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: images::load_dependent(compiler, &images::ROWS, "embed")? })
    }

    /// The token that stands for element `index` of [`EmbeddingOperands::sampled`]. It lets the
    /// host describe a step before it knows the previous step's tokens.
    pub const fn sampled(index: u32) -> u32 {
        1 << 31 | index
    }

    /// Enqueues the lookup.
    pub fn execute(&self, stream: &Stream, operands: &mut EmbeddingOperands) -> Result<()> {
        let EmbeddingOperands { tokens, sampled, table, scale, output } = operands;
        check::require(!table.layout().is_gated(), "the table", "gated", "a plain weight")?;
        let lookup = Lookup { indices: tokens, sampled: *sampled, scale: *scale };
        self.launch(stream, lookup, table.values(), table.layout().columns(), output)
    }

    /// Enqueues a copy of the rows `indices` of `source`, which is as wide as `output`.
    pub fn select_rows(
        &self,
        stream: &Stream,
        indices: &DeviceBuffer<u32>,
        source: &DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let features = Operand("output", output).rows(Operand("indices", indices).rows(1)?)?;
        self.launch(stream, Lookup { indices, sampled: None, scale: 1.0 }, source, features, output)
    }

    fn launch(
        &self,
        stream: &Stream,
        lookup: Lookup,
        table: &DeviceBuffer<bf16>,
        features: u32,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (rows, source) = (Operand("tokens", lookup.indices).rows(1)?, Operand("table", table));
        Operand("output", output).has_shape(rows, features)?.is_apart_from(&source)?;
        let params = params::EmbeddingParams {
            table: stream.pointer(table)?,
            tokens: stream.pointer(lookup.indices)?,
            sampled: params::optional(stream, lookup.sampled)?,
            output: stream.pointer_mut(output)?,
            fault: stream.context().fault_flag(),
            sampled_count: lookup.sampled.map_or(Ok(0), |list| Operand("sampled", list).rows(1))?,
            vocabulary: source.rows(features)?,
            features,
            scale: lookup.scale,
        };
        // SAFETY: block r reads token r and writes output row r. The kernel bounds each index by
        // `sampled_count` and `vocabulary`, which come from the buffers' lengths.
        Ok(unsafe { self.kernel.launch(stream, images::blocks(rows, 256, 0), (params,)) }?)
    }
}

struct Lookup<'a> {
    indices: &'a DeviceBuffer<u32>,
    sampled: Option<&'a DeviceBuffer<u32>>,
    scale: f32,
}

//! Copies a checkpoint's matrices into weights, in the encoding that they have.

use std::ops::Range;

use libmir_models::{self as models, Checkpoint, Matrix};
use mircuda::bf16;
use mircuda_ops::{
    AffineOffset, Encoding, QuantizedRows, StagedBuffer, Weight, WeightBuilder, WeightLayout,
};

use crate::{CudaBackend, Error, Result};

/// 16 MiB: long enough to hide the cost of a copy's launch, and quick to pin.
const CHUNK_BITS: usize = 128 << 20;

pub(crate) fn encoding(matrix: &Matrix) -> Result<Encoding> {
    Ok(match matrix.encoding() {
        models::Encoding::Dense => Encoding::Bf16,
        models::Encoding::Affine { bits, group_size, offset } => {
            let offset = match offset {
                models::AffineOffset::Symmetric => AffineOffset::Symmetric,
                models::AffineOffset::ZeroPoint => AffineOffset::ZeroPoint,
                models::AffineOffset::Bias => AffineOffset::Bias,
                other => return Err(Error::unsupported(other)),
            };
            Encoding::Affine { bits, group_size, offset }
        }
        models::Encoding::NvFp4 => Encoding::NvFp4,
        models::Encoding::MxFp4 => Encoding::MxFp4,
        models::Encoding::MxFp8 => Encoding::MxFp8,
        models::Encoding::Fp8 { group_size } => Encoding::Fp8 { group_size },
        other => return Err(Error::unsupported(other)),
    })
}

/// The layout of a weight that holds `matrix` alone.
pub(crate) fn layout(matrix: &Matrix) -> Result<WeightLayout> {
    Ok(WeightLayout::new(matrix.rows(), matrix.columns())?.with_encoding(encoding(matrix)?)?)
}

fn chunk_rows(matrix: &Matrix) -> usize {
    let row_bits = matrix.columns() * matrix.encoding().bits().unwrap_or(16);
    (CHUNK_BITS / row_bits.max(1)).min(matrix.rows()).max(1)
}

/// Moves matrices to the device a few megabytes at a time.
pub(crate) struct WeightCopier {
    backend: CudaBackend,
    staging: StagedBuffer<bf16>,
}

impl WeightCopier {
    /// Sizes its staging buffer for `matrices`.
    pub fn new(backend: &CudaBackend, matrices: &[Matrix]) -> Result<Self> {
        let dense = matrices.iter().filter(|matrix| matrix.encoding() == models::Encoding::Dense);
        let longest = dense.map(|matrix| chunk_rows(matrix) * matrix.columns()).max().unwrap_or(0);
        Ok(Self {
            backend: backend.clone(),
            staging: StagedBuffer::new(backend.pool(), backend.stream(), longest)?,
        })
    }

    /// Stacks `parts`, which share the layout's encoding and one column order. `progress` is told
    /// the parameters of each chunk.
    pub fn stack(
        &mut self,
        layout: WeightLayout,
        parts: &[&Matrix],
        mut progress: impl FnMut(usize),
    ) -> Result<WeightBuilder> {
        let mut builder = self.backend.weight_builder(layout)?;
        if let Some(order) = parts.first().and_then(|matrix| matrix.column_order()) {
            builder.set_column_order(order)?;
        }
        let mut first_row = 0;
        for matrix in parts {
            for start in (0..matrix.rows()).step_by(chunk_rows(matrix)) {
                let rows = start..matrix.rows().min(start + chunk_rows(matrix));
                let parameters = rows.len() * matrix.columns();
                self.copy(matrix, rows, &mut builder, first_row + start)
                    .map_err(|error| error.in_tensor(matrix.name()))?;
                progress(parameters);
            }
            first_row += matrix.rows();
        }
        Ok(builder)
    }

    /// The host reads each chunk while the device places the one before.
    fn copy(
        &mut self,
        matrix: &Matrix,
        rows: Range<usize>,
        builder: &mut WeightBuilder,
        target: usize,
    ) -> Result<()> {
        if matrix.encoding() == models::Encoding::Dense {
            let len = rows.len() * matrix.columns();
            let read = |chunk: &mut [bf16]| {
                matrix.read_bf16(rows, 0..matrix.columns(), chunk).map_err(Error::from)
            };
            self.staging.upload(self.backend.stream(), len, read)?;
            return Ok(builder.write_rows(target, &self.staging.device().view(..len)?)?);
        }
        let (read, mut lists) = (matrix.read_quantized(rows)?, QuantizedRows::default());
        lists.codes = &read.codes;
        lists.scales = &read.scales;
        lists.scale_codes = &read.scale_codes;
        lists.offsets = &read.offsets;
        lists.row_scales = &read.row_scales;
        Ok(builder.write_quantized(target, &lists)?)
    }
}

impl CudaBackend {
    /// Starts a weight for the general operations, to be filled from host or device memory.
    pub fn weight_builder(&self, layout: WeightLayout) -> Result<WeightBuilder> {
        Ok(WeightBuilder::new(self.compiler(), self.pool(), self.stream(), layout)?)
    }

    /// Loads a checkpoint's matrix for the general operations. A quantized one stays packed.
    pub fn load_weight(&self, checkpoint: &Checkpoint, name: &str) -> Result<Weight> {
        let matrix = [checkpoint.tensor(name)?];
        let builder =
            WeightCopier::new(self, &matrix)?.stack(layout(&matrix[0])?, &[&matrix[0]], drop)?;
        Ok(builder.finish()?)
    }
}

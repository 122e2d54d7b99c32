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

/// Moves matrices to the device a few megabytes at a time.
pub(crate) struct WeightCopier {
    backend: CudaBackend,
    /// It grows to the longest chunk of BF16 values.
    staging: StagedBuffer<bf16>,
}

impl WeightCopier {
    pub fn new(backend: &CudaBackend) -> Result<Self> {
        Ok(Self {
            backend: backend.clone(),
            staging: StagedBuffer::new(backend.pool(), backend.stream(), 0)?,
        })
    }

    /// Writes `matrix` from `first_row` on, into a builder of its encoding. `progress` is told the
    /// parameters of each chunk.
    pub fn write(
        &mut self,
        matrix: &Matrix,
        builder: &mut WeightBuilder,
        first_row: usize,
        mut progress: impl FnMut(usize),
    ) -> Result<()> {
        let encoding = builder.layout().encoding();
        if let Some(order) = matrix.column_order() {
            builder.set_column_order(order)?;
        }
        let chunk_rows = (CHUNK_BITS / (matrix.columns() * encoding.bits())).max(1);
        for start in (0..matrix.rows()).step_by(chunk_rows) {
            let rows = start..matrix.rows().min(start + chunk_rows);
            let parameters = rows.len() * matrix.columns();
            self.copy(matrix, rows, builder, first_row + start)
                .map_err(|error| error.in_tensor(matrix.name()))?;
            progress(parameters);
        }
        Ok(())
    }

    /// The host reads each chunk while the device places the one before.
    fn copy(
        &mut self,
        matrix: &Matrix,
        rows: Range<usize>,
        builder: &mut WeightBuilder,
        target: usize,
    ) -> Result<()> {
        if builder.layout().encoding() == Encoding::Bf16 {
            let len = rows.len() * matrix.columns();
            if len > self.staging.device().len() {
                self.staging = StagedBuffer::new(
                    self.backend.pool(),
                    self.backend.stream(),
                    len.next_power_of_two(),
                )?;
            }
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
        let matrix = checkpoint.tensor(name)?;
        let mut builder = self.weight_builder(layout(&matrix)?)?;
        WeightCopier::new(self)?.write(&matrix, &mut builder, 0, drop)?;
        Ok(builder.finish()?)
    }
}

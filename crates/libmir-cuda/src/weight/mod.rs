//! Copies a checkpoint's matrices into weights, in the encoding that they have.

mod copier;
mod piece;

pub(crate) use copier::WeightCopier;
use libmir_models::{self as models, Checkpoint, Matrix};
use mircuda_ops::{AffineOffset, Encoding, Weight, WeightBuilder, WeightLayout};
pub(crate) use piece::Source;

use crate::{CudaBackend, Error, Result};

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

impl CudaBackend {
    /// Starts a weight for the general operations, to be filled from host or device memory.
    pub fn weight_builder(&self, layout: WeightLayout) -> Result<WeightBuilder> {
        Ok(WeightBuilder::new(self.compiler(), self.pool(), self.stream(), layout)?)
    }

    /// Loads a checkpoint's matrix for the general operations. A quantized one stays packed.
    pub fn load_weight(&self, checkpoint: &Checkpoint, name: &str) -> Result<Weight> {
        let matrix = checkpoint.tensor(name)?;
        let mut builder = self.weight_builder(layout(&matrix)?)?;
        let source = Source { matrix, index: 0, first_row: 0 };
        WeightCopier::new(self).write(&[source], &mut builder, drop)?;
        Ok(builder.finish()?)
    }
}

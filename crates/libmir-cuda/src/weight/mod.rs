//! Copies a checkpoint's matrices into weights, in the encoding that they have.

mod copier;
mod piece;

pub(crate) use copier::WeightCopier;
use libmir_models::{Checkpoint, Matrix};
use mircuda_ops::{Weight, WeightBuilder, WeightLayout};
pub(crate) use piece::Source;

use crate::{CudaBackend, Result};

/// The layout of a weight that holds `matrix` alone.
pub(crate) fn layout(matrix: &Matrix) -> Result<WeightLayout> {
    Ok(WeightLayout::new(matrix.rows(), matrix.columns())?.with_encoding(matrix.encoding())?)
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

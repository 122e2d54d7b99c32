use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::WeightLayout;

use super::{AffineQuantizedConfig, AffineQuantizedWeight, Bf16Linear};
use crate::{CudaBackend, Result};

/// Multiplies rows by one matrix of an [`AffineQuantizedWeight`].
#[derive(Clone, Debug)]
pub struct AffineQuantizedBf16Qmm {
    linear: Bf16Linear,
    stack: WeightLayout,
}

/// The same product, for one row.
pub type AffineQuantizedBf16Linear = AffineQuantizedBf16Qmm;

impl AffineQuantizedBf16Qmm {
    /// Enqueues the product with matrix number `matrix` of `weight`.
    pub fn execute(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &AffineQuantizedWeight,
        matrix: usize,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let selected = weight.expect_bank(self.stack)?.weight().matrix(matrix)?;
        self.linear.execute_weight(input, &selected, output)
    }
}

impl CudaBackend {
    /// Prepares an affine product for up to `tokens` rows, on a stack of `matrices`.
    pub fn prepare_affine_quantized_bf16_qmm(
        &self,
        tokens: usize,
        config: AffineQuantizedConfig,
        matrices: usize,
    ) -> Result<AffineQuantizedBf16Qmm> {
        let stack = config.0.with_matrices(matrices)?;
        Ok(AffineQuantizedBf16Qmm { linear: Bf16Linear::new(self, tokens, config.0)?, stack })
    }

    /// Prepares an affine product for one row, on a stack of `matrices`.
    pub fn prepare_affine_quantized_bf16_linear(
        &self,
        input_features: usize,
        output_features: usize,
        matrices: usize,
        group_size: usize,
        bits: usize,
    ) -> Result<AffineQuantizedBf16Linear> {
        let config = AffineQuantizedConfig::new(input_features, output_features, group_size, bits)?;
        self.prepare_affine_quantized_bf16_qmm(1, config, matrices)
    }
}

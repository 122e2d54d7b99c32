//! Single operations on a backend's stream: typed fronts on [`kernels`](crate::kernels).

mod affine;
mod affine_weight;
mod attention;
mod batch;
mod kv;
mod linear;
mod nvfp4;
mod pack;
mod rows;
mod sampler;
mod selected;

pub use affine::{AffineQuantizedBf16Linear, AffineQuantizedBf16Qmm};
pub use affine_weight::{AffineQuantizedConfig, AffineQuantizedTensors, AffineQuantizedWeight};
pub use attention::{BatchedPagedAttentionBf16, PagedAttentionBf16};
pub use batch::{PagedDecodeBatch, PagedPrefillBatch};
pub use kv::PagedKvCache;
pub(crate) use kv::kv_layout;
pub use linear::{
    Bf16Fp32Linear, Bf16Linear, Bf16Projection, Bf16VectorLinear, DenseLinear, DensePlanRequest,
    DenseRole, ExecutionPhase,
};
pub use nvfp4::{NvFp4Bf16Linear, NvFp4Config, NvFp4Tensors};
pub use pack::{Bf16LinearPack, Bf16LinearPackWeights};
pub use rows::{RmsNormBf16, RopeBf16};
pub use sampler::DeviceSamplerBf16;
pub use selected::{
    SelectedAffineGatedBf16Linear, SelectedAffinePairBf16Linear, SelectedAffinePairWeights,
    SelectedAffineReduceBf16Linear,
};

use crate::{Error, Result};

fn require_some(name: &'static str, count: usize) -> Result<()> {
    if count == 0 {
        let (value, expected) = (count.to_string(), "at least 1");
        return Err(libmir_runtime::Error::InvalidSetting { name, value, expected }.into());
    }
    Ok(())
}

/// The most rows that an operation was prepared for.
#[derive(Clone, Copy, Debug)]
struct Capacity {
    operation: &'static str,
    rows: usize,
}

impl Capacity {
    /// Refuses zero for the number of rows, or for their width.
    fn new(operation: &'static str, rows: usize, width: usize) -> Result<Self> {
        require_some("the number of rows", rows)?;
        require_some("the number of features", width)?;
        Ok(Self { operation, rows })
    }

    fn check(self, rows: usize) -> Result<()> {
        if rows > self.rows {
            return Err(Error::TooManyRows {
                operation: self.operation,
                capacity: self.rows,
                rows,
            });
        }
        Ok(())
    }
}

use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{NormWeight, RmsNorm, Rope, RopeSpec};

use super::Capacity;
use crate::{CudaBackend, CudaTensor, Result};

/// `output = input / sqrt(mean(input * input) + epsilon) * weight`, for each row.
#[derive(Clone, Debug)]
pub struct RmsNormBf16 {
    stream: Stream,
    norm: RmsNorm,
    capacity: Capacity,
    features: usize,
    epsilon: f32,
}

impl RmsNormBf16 {
    /// Enqueues the norm, with `weight` `[features]`.
    pub fn execute(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &CudaTensor,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.capacity.check(input.len() / self.features)?;
        let weight =
            NormWeight::new(weight.expect_bf16(&[self.features])?.view(..)?, self.epsilon)?;
        Ok(self.norm.execute(&self.stream, input, &weight, output)?)
    }
}

/// Rotates heads by their position.
#[derive(Debug)]
pub struct RopeBf16 {
    stream: Stream,
    rope: Rope,
}

impl RopeBf16 {
    /// Enqueues the rotation of `input` `[rows, heads, head_size]`, with one position a row.
    pub fn execute(
        &self,
        input: &DeviceBuffer<bf16>,
        positions: &DeviceBuffer<u32>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        Ok(self.rope.execute(&self.stream, input, positions, output)?)
    }
}

impl CudaBackend {
    /// Prepares an RMS norm for up to `rows` rows.
    pub fn prepare_rms_norm_bf16(
        &self,
        rows: usize,
        features: usize,
        epsilon: f32,
    ) -> Result<RmsNormBf16> {
        Ok(RmsNormBf16 {
            stream: self.stream().clone(),
            norm: RmsNorm::compile(self.compiler())?,
            capacity: Capacity::new("the norm", rows, features)?,
            features,
            epsilon,
        })
    }

    /// Prepares a rotation. [`libmir_models::RopeSpec`] computes the frequencies of each kind of
    /// RoPE scaling.
    pub fn prepare_rope_bf16(&self, spec: RopeSpec) -> Result<RopeBf16> {
        let rope = Rope::prepare(self.compiler(), self.pool(), self.stream(), &spec)?;
        Ok(RopeBf16 { stream: self.stream().clone(), rope })
    }
}

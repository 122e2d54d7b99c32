use std::ops::Range;
use std::sync::Arc;

use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{Weight, WeightLayout};

use super::{Bf16Linear, ExecutionPhase};
use crate::{CudaBackend, CudaTensor, Error, Result};

fn stacked_layout(output_features: &[usize], input_features: usize) -> Result<WeightLayout> {
    let total = output_features.iter().fold(0, |total: usize, &part| total.saturating_add(part));
    Ok(WeightLayout::new(total, input_features)?)
}

/// The weights of a [`Bf16LinearPack`], stacked into one matrix. Clones share it.
#[derive(Clone, Debug)]
pub struct Bf16LinearPackWeights<const N: usize> {
    weight: Arc<Weight>,
    names: String,
    output_features: [usize; N],
}

impl<const N: usize> Bf16LinearPackWeights<N> {
    /// Copies BF16 matrices of one width. They may be dropped afterwards.
    pub fn new(backend: &CudaBackend, tensors: [&CudaTensor; N]) -> Result<Self> {
        let output_features = tensors.map(|tensor| tensor.shape().first().copied().unwrap_or(0));
        let columns =
            tensors.first().and_then(|tensor| tensor.shape().last()).copied().unwrap_or(0);
        let parts = tensors
            .iter()
            .zip(output_features)
            .map(|(tensor, rows)| tensor.expect_bf16(&[rows, columns]));
        let parts = parts.collect::<Result<Vec<_>>>()?;

        let layout = stacked_layout(&output_features, columns)?;
        let mut builder = backend.weight_builder(layout)?;
        let mut first_row = 0;
        for (part, rows) in parts.into_iter().zip(output_features) {
            builder.write_rows(first_row, part)?;
            first_row += rows;
        }
        let names = tensors.map(CudaTensor::name).join(" + ");
        Ok(Self { weight: Arc::new(builder.finish()?), names, output_features })
    }
}

/// `N` projections of one input, as one product. A row of output holds them side by side.
#[derive(Clone, Debug)]
pub struct Bf16LinearPack<const N: usize> {
    linear: Bf16Linear,
    input_features: usize,
    output_features: [usize; N],
}

impl<const N: usize> Bf16LinearPack<N> {
    /// Prepares the product for up to `tokens` rows.
    pub fn new(
        backend: &CudaBackend,
        phase: ExecutionPhase,
        tokens: usize,
        input_features: usize,
        output_features: [usize; N],
    ) -> Result<Self> {
        tracing::debug!(?phase, tokens, input_features, ?output_features, "preparing a pack");
        let linear =
            Bf16Linear::new(backend, tokens, stacked_layout(&output_features, input_features)?)?;
        Ok(Self { linear, input_features, output_features })
    }

    /// Where each projection lies in a row of output.
    pub fn columns(&self) -> [Range<usize>; N] {
        let mut end = 0;
        self.output_features.map(|features| {
            end += features;
            end - features..end
        })
    }

    /// Enqueues the product.
    pub fn execute(
        &self,
        input: &DeviceBuffer<bf16>,
        weights: &Bf16LinearPackWeights<N>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let expected = (self.output_features, self.input_features);
        let actual = (weights.output_features, weights.weight.layout().input_features());
        if actual != expected {
            let [expected, actual] =
                [expected, actual].map(|(rows, columns)| format!("{rows:?} rows of {columns}"));
            return Err(Error::Tensor { name: weights.names.clone(), expected, actual });
        }
        self.linear.execute_weight(input, &weights.weight, output)
    }
}

use std::sync::Arc;

use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Linear, LinearInput, LinearOutput, LinearScratch, NormWeight, NormedOutput, Weight,
};

use crate::Result;

/// A weight with the kernels that multiply by it.
#[derive(Debug)]
pub(crate) struct Product {
    pub linear: Linear,
    pub weight: Arc<Weight>,
}

/// The projections of one input. They are one product, unless their encodings differ.
#[derive(Debug)]
pub(crate) struct Projection {
    pub products: Vec<Product>,
    pub input_features: usize,
    pub output_features: usize,
}

impl Projection {
    /// The width of the scratch that it needs even without a norm.
    pub fn scratch_features(&self) -> usize {
        let is_reordered = self.products.iter().any(|product| product.weight.has_column_order());
        if is_reordered { self.input_features } else { 0 }
    }

    pub fn execute<Out: LinearOutput>(
        &self,
        stream: &Stream,
        values: &DeviceBuffer<bf16>,
        norm: Option<&NormWeight>,
        scratch: &mut LinearScratch,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        for Product { linear, weight } in &self.products {
            linear.execute_with(stream, LinearInput { values, norm, scratch }, weight, output)?;
        }
        Ok(())
    }

    /// Also norms the output, where `normed` asks for that. The projection must be one product.
    pub fn execute_then_norm(
        &self,
        stream: &Stream,
        values: &DeviceBuffer<bf16>,
        scratch: &mut LinearScratch,
        output: &mut DeviceBuffer<bf16>,
        normed: Option<NormedOutput>,
    ) -> Result<()> {
        let Some(normed) = normed else {
            return self.execute(stream, values, None, scratch, output);
        };
        let (Product { linear, weight }, input) =
            (&self.products[0], LinearInput { values, norm: None, scratch });
        Ok(linear.execute_then_norm(stream, input, weight, output, normed)?)
    }
}

mod builder;
mod layout;

pub use builder::WeightBuilder;
pub use layout::WeightLayout;
use mircuda::{DeviceBuffer, Stream, bf16};

use crate::Result;
use crate::check::Operand;

/// The matrix of a linear layer or an embedding, with any bias.
///
/// Kernels start to read a weight before earlier kernels have ended, so it must not be written
/// through another view once it is made.
#[derive(Debug)]
pub struct Weight {
    layout: WeightLayout,
    values: DeviceBuffer<bf16>,
    bias: Option<DeviceBuffer<bf16>>,
}

impl Weight {
    /// Takes row-major `[output_features, input_features]` values as they are, after waiting for
    /// whatever `stream` still writes.
    pub fn from_bf16(
        stream: &Stream,
        values: DeviceBuffer<bf16>,
        output_features: usize,
        input_features: usize,
    ) -> Result<Self> {
        let layout = WeightLayout::new(output_features, input_features)?;
        Operand("weight", &values).has_shape(layout.rows(), layout.columns())?;
        stream.synchronize()?;
        Ok(Self { layout, values, bias: None })
    }

    /// The shape that a [`Linear`](crate::Linear) must be compiled for.
    pub fn layout(&self) -> WeightLayout {
        self.layout
    }

    pub(crate) fn values(&self) -> &DeviceBuffer<bf16> {
        &self.values
    }

    pub(crate) fn bias(&self) -> Option<&DeviceBuffer<bf16>> {
        self.bias.as_ref()
    }
}

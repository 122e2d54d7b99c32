use std::fmt;

use crate::{Result, check};

/// The checked shape of a [`Weight`](crate::Weight).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightLayout {
    output_features: u32,
    input_features: u32,
    is_gated: bool,
}

impl WeightLayout {
    /// One row for each output feature.
    pub fn new(output_features: usize, input_features: usize) -> Result<Self> {
        Ok(Self {
            output_features: check::count("the number of output features", output_features)?,
            input_features: check::count("the number of input features", input_features)?,
            is_gated: false,
        })
    }

    /// A gate row and an up row for each output feature.
    pub fn gated(output_features: usize, input_features: usize) -> Result<Self> {
        check::count("the number of gate and up rows", output_features.saturating_mul(2))?;
        Ok(Self { is_gated: true, ..Self::new(output_features, input_features)? })
    }

    /// The width of a row of output.
    pub fn output_features(&self) -> usize {
        self.output_features as usize
    }

    /// The width of a row of input.
    pub fn input_features(&self) -> usize {
        self.input_features as usize
    }

    /// Whether it fuses a gate and an up projection.
    pub fn is_gated(&self) -> bool {
        self.is_gated
    }

    /// The device memory that the matrix takes.
    pub fn bytes(&self) -> usize {
        self.rows() as usize * self.input_features() * 2
    }

    /// Gate and up rows alternate in blocks of 8, so a gated weight is padded to whole blocks.
    pub(crate) fn rows(&self) -> u32 {
        if self.is_gated {
            self.output_features.next_multiple_of(8) * 2
        } else {
            self.output_features
        }
    }

    pub(crate) fn columns(&self) -> u32 {
        self.input_features
    }

    pub(crate) fn outputs(&self) -> u32 {
        self.output_features
    }
}

impl fmt::Display for WeightLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let kind = if self.is_gated { "gated " } else { "" };
        write!(formatter, "{kind}[{}, {}]", self.output_features, self.input_features)
    }
}

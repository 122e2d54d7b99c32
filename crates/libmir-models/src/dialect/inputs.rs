//! What a dialect's settings say of the inputs of a module with FP8 weights.

use super::module::Module;
use crate::{InputScale, Result};

/// ModelOpt's, compressed-tensors' and AutoRound's name for a fixed scale, and then transformers'.
const FIXED_SCALES: [&str; 2] = ["input_scale", "activation_scale"];
/// Activations beside random weights are near 1, and this saturates at 28.
const RANDOM_FIXED_SCALE: f32 = 1.0 / 16.0;

/// Activations that are declared as FP8, in a way that is implemented.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Inputs {
    /// A tensor holds their scale.
    Static,
    Token,
    Group,
}

impl Inputs {
    /// A module that lacks the tensor of its fixed scale was not calibrated, and keeps its inputs.
    pub(super) fn stored_scale(self, module: &Module) -> Result<Option<InputScale>> {
        if self != Self::Static {
            return Ok(Some(self.implied_scale()));
        }
        let part = FIXED_SCALES.into_iter().find(|part| module.get(part).is_some());
        part.map(|part| module.positive(part).map(InputScale::Fixed)).transpose()
    }

    /// What follows from the settings alone, which is all that random weights have.
    pub(super) fn implied_scale(self) -> InputScale {
        match self {
            Self::Static => InputScale::Fixed(RANDOM_FIXED_SCALE),
            Self::Token => InputScale::Token,
            Self::Group => InputScale::Group,
        }
    }
}

//! What a dialect's settings say of the inputs of a module with FP8 weights.

use super::{Dialect, Module};
use crate::{Encoding, InputScale, Result, spec::Role};

/// ModelOpt's, compressed-tensors' and AutoRound's name for a fixed scale, and then transformers'.
const FIXED_SCALES: [&str; 2] = ["input_scale", "activation_scale"];
/// Activations beside random weights are near 1, and this saturates at 28.
const RANDOM_FIXED_SCALE: f32 = 1.0 / 16.0;

/// Activations that are declared as FP8, in a way that is implemented.
#[derive(Clone, Copy)]
pub(crate) enum Inputs {
    /// A tensor holds their scale.
    Static,
    Token,
    Group,
}

/// A module that lacks the tensor of its fixed scale was not calibrated, and keeps its inputs.
pub(super) fn stored_scale(
    dialect: &dyn Dialect,
    module: &Module,
    encoding: Encoding,
) -> Result<Option<InputScale>> {
    let part = || FIXED_SCALES.into_iter().find(|part| module.get(part).is_some());
    scale(dialect, module, encoding, || part().map(|part| module.positive(part)).transpose())
}

pub(super) fn random_scale(
    dialect: &dyn Dialect,
    module: &Module,
    encoding: Encoding,
) -> Result<Option<InputScale>> {
    scale(dialect, module, encoding, || Ok(Some(RANDOM_FIXED_SCALE)))
}

fn scale(
    dialect: &dyn Dialect,
    module: &Module,
    encoding: Encoding,
    fixed: impl FnOnce() -> Result<Option<f32>>,
) -> Result<Option<InputScale>> {
    // A table has no inputs, and a latent's expansion is applied to queries and results, not to latents.
    let is_product = !matches!(module.role, Role::Embedding | Role::Expansion);
    if !is_product || !matches!(encoding, Encoding::Fp8 { .. }) {
        return Ok(None);
    }
    Ok(match dialect.inputs(module).map_err(|cause| module.blame(cause))? {
        Some(Inputs::Static) => fixed()?.map(InputScale::Fixed),
        Some(Inputs::Token) => Some(InputScale::Token),
        Some(Inputs::Group) => Some(InputScale::Group),
        None => None,
    })
}

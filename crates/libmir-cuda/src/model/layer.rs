use mircuda_ops::{AttentionSettings, HeadTransform, NormWeight};

use super::Projection;

/// What surrounds attention or an activation: a way out of the residual stream, and a way back.
#[derive(Debug)]
pub(crate) struct Branch {
    pub input_norm: NormWeight,
    /// Queries, keys and values as one product, or gate and up with their activation.
    pub input: Projection,
    /// Adds to the residual stream, unless `output_norm` comes between.
    pub output: Projection,
    pub output_norm: Option<NormWeight>,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention: Branch,
    pub transform: HeadTransform,
    pub settings: AttentionSettings,
    pub feed_forward: Branch,
}

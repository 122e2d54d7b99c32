use std::sync::Arc;

use mircuda_ops::{AttentionSettings, HeadTransform, Linear, NormWeight, Weight};

/// A weight with the kernels that multiply by it.
#[derive(Debug)]
pub(crate) struct Projection {
    pub linear: Linear,
    pub weight: Arc<Weight>,
}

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

impl Projection {
    pub fn input_features(&self) -> usize {
        self.weight.layout().input_features()
    }

    pub fn output_features(&self) -> usize {
        self.weight.layout().output_features()
    }
}

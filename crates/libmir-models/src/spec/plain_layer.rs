//! The classic transformer layer, as vision towers have it.

pub use mircuda_types::Gelu;

use super::{AttentionSpec, ProjectionSpec, VectorSpec};

/// Attention and then an MLP, each after its norm and added to the residual stream.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlainLayerSpec {
    /// Normalizes the input of attention.
    pub attention_norm: LayerNormSpec,
    /// One weight gives its queries, keys and values.
    pub attention: AttentionSpec,
    /// The feed-forward branch.
    pub mlp: PlainMlpSpec,
}

/// `down(gelu(up(norm(x))))`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlainMlpSpec {
    /// Normalizes each row of the residual stream.
    pub norm: LayerNormSpec,
    /// Feeds the activation.
    pub up: ProjectionSpec,
    /// The activation's form.
    pub gelu: Gelu,
    /// Gives the result.
    pub down: ProjectionSpec,
}

/// `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerNormSpec {
    /// One for each feature.
    pub weight: VectorSpec,
    /// One for each feature.
    pub bias: VectorSpec,
    /// Added to the variance.
    pub epsilon: f32,
}

impl PlainLayerSpec {
    pub(super) fn projections(&self) -> [&ProjectionSpec; 4] {
        [&self.attention.query, &self.attention.output, &self.mlp.up, &self.mlp.down]
    }
}

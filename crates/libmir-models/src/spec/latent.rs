//! Attention that keeps one short vector a token.

pub use mircuda_types::LatentShape;

use super::tensors::{MatrixSpec, NormSpec, ProjectionSpec};
use crate::RopeSpec;

/// Causal multi-head latent attention. Each head's plain key and its value are products of a token's
/// latent, so only that is kept, beside one turned key for all heads.
#[derive(Clone, Debug, PartialEq)]
pub struct LatentSpec {
    /// Its heads.
    pub shape: LatentShape,
    /// Gives each head's query, or what `query_expansion` makes them of.
    pub query: ProjectionSpec,
    /// A norm and a second projection on the way to the queries.
    pub query_expansion: Option<(NormSpec, ProjectionSpec)>,
    /// Gives the latent, and then the part of the keys that turns.
    pub latent: ProjectionSpec,
    /// Normalizes the latent.
    pub latent_norm: NormSpec,
    /// Makes keys and values of it.
    pub expansion: Expansion,
    /// Maps the heads back to the residual stream.
    pub output: ProjectionSpec,
    /// Turns all of the last `rotary_size` elements of queries and keys.
    pub rope: RopeSpec,
    /// Multiplies the scores, before the softmax.
    pub scale: f32,
}

/// How the products from a latent are stored. [`Checkpoint::expansion`](crate::Checkpoint::expansion)
/// reads either.
#[derive(Clone, Debug, PartialEq)]
pub enum Expansion {
    /// For each head in turn, the rows of its plain key and then those of its value.
    Joined(MatrixSpec),
    /// For each head, the transpose of its key's matrix, and its value's matrix.
    ByHead(Vec<[MatrixSpec; 2]>),
}

impl Expansion {
    pub(crate) fn matrices(&self) -> &[MatrixSpec] {
        match self {
            Self::Joined(matrix) => std::slice::from_ref(matrix),
            Self::ByHead(heads) => heads.as_flattened(),
        }
    }
}

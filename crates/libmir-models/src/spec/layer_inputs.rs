//! An input of its own for each layer, made from the token.

use super::{Activation, MatrixSpec, NormSpec, ProjectionSpec};

/// For a token and its first row `x` of the residual stream, the layers' inputs lie side by side in
///
/// ```text
/// (norm(projection(x) * projection_scale) + table[token] * table_scale) * scale
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct LayerInputsSpec {
    /// A row for each token.
    pub table: MatrixSpec,
    /// Multiplies that row.
    pub table_scale: f32,
    /// The token whose row serves the rows of a span.
    pub span_token: u32,
    /// Gives as many features as a row of the table has.
    pub projection: ProjectionSpec,
    /// Multiplies them.
    pub projection_scale: f32,
    /// Normalizes each layer's part of them.
    pub norm: NormSpec,
    /// Multiplies the sum.
    pub scale: f32,
}

/// Adds `output_norm(output(activation(gate(x), input)))` to the residual stream `x`.
#[derive(Clone, Debug, PartialEq)]
pub struct InputBranchSpec {
    /// Gives a gate for each element of the layer's input.
    pub gate: ProjectionSpec,
    /// Joins the two.
    pub activation: Activation,
    /// Maps the result back to the residual stream.
    pub output: ProjectionSpec,
    /// Normalizes that.
    pub output_norm: NormSpec,
}

//! The input that each layer has of its own.

use libmir_models::InputBranchSpec;

use crate::{ReferenceModel, Result, math};

impl ReferenceModel {
    /// For each layer, a row for each of the `embedded` rows. `tokens` has none for those of a span.
    pub(crate) fn layer_inputs(
        &self,
        tokens: &[Option<u32>],
        embedded: &[f32],
    ) -> Result<Vec<Vec<f32>>> {
        let layers = self.spec().layers.len();
        let Some(spec) = &self.spec().layer_inputs else { return Ok(vec![Vec::new(); layers]) };
        let mut projected = self.project(embedded, &spec.projection)?;
        math::scale(&mut projected, spec.projection_scale);
        let mut inputs = self.norm(projected, &spec.norm)?;
        let tokens: Vec<_> = tokens.iter().map(|token| token.unwrap_or(spec.span_token)).collect();
        math::add(&mut inputs, &self.look_up(&spec.table, &tokens, spec.table_scale)?);
        math::scale(&mut inputs, spec.scale);
        let of_layer = |layer| inputs.chunks(spec.norm.size).skip(layer).step_by(layers);
        Ok((0..layers).map(|layer| of_layer(layer).flatten().copied().collect()).collect())
    }

    /// What the branch adds to the residual stream.
    pub(crate) fn input_branch(
        &self,
        spec: &InputBranchSpec,
        residual: &[f32],
        input: &[f32],
    ) -> Result<Vec<f32>> {
        let gated = math::activate(spec.activation, &self.project(residual, &spec.gate)?, input);
        self.norm(self.project(&gated, &spec.output)?, &spec.output_norm)
    }
}

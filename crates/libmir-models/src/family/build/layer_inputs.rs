//! The tensors that give each layer an input of its own.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{Layer, MAX_HIDDEN_SIZE, MAX_VOCABULARY};
use crate::family::{Architecture, Switch};
use crate::{InputBranchSpec, LayerInputsSpec, MatrixSpec, ProjectionSpec, Result};

impl Architecture {
    pub(super) fn layer_inputs(
        &self,
        prefix: &str,
        [vocabulary, hidden_size]: [usize; 2],
        layers: usize,
    ) -> Result<Option<LayerInputsSpec>> {
        let Some(size) = self.layer_input_size()? else { return Ok(None) };
        let rows = self.config.whole("vocab_size_per_layer_input", vocabulary, MAX_VOCABULARY)?;
        let span_token = self.config.whole("pad_token_id", 0, vocabulary - 1)?.unwrap_or(0) as u32;
        let (width, weight) = (layers * size, |module| format!("{prefix}{module}.weight"));
        Ok(Some(LayerInputsSpec {
            table: MatrixSpec::new(
                weight("embed_tokens_per_layer"),
                [rows.unwrap_or(vocabulary), width],
            ),
            table_scale: (size as f32).sqrt(),
            span_token,
            projection: ProjectionSpec::new(
                weight("per_layer_model_projection"),
                [width, hidden_size],
                false,
            ),
            projection_scale: (hidden_size as f32).sqrt().recip(),
            norm: self.norm(&format!("{prefix}per_layer_projection_norm"), size)?,
            scale: FRAC_1_SQRT_2,
        }))
    }

    fn layer_input_size(&self) -> Result<Option<usize>> {
        let size = self
            .family
            .layer_inputs
            .map_or(Ok(None), |key| self.config.whole(key, 0, MAX_HIDDEN_SIZE))?;
        Ok(size.filter(|&size| size > 0))
    }
}

impl Layer<'_> {
    pub(super) fn input_branch(&self) -> Result<Option<InputBranchSpec>> {
        let Some(size) = self.model.layer_input_size()? else { return Ok(None) };
        Ok(Some(InputBranchSpec {
            gate: self.projection("per_layer_input_gate", [size, self.hidden_size], Switch::Off)?,
            activation: self.activation()?,
            output: self.projection(
                "per_layer_projection",
                [self.hidden_size, size],
                Switch::Off,
            )?,
            output_norm: self.norm("post_per_layer_input_norm")?,
        }))
    }
}

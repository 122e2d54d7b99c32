//! Which layers follow the gated delta rule, with their heads and tensors.

use super::attention::{FULL, MAX_HEAD_SIZE, MAX_HEADS};
use super::{Layer, MAX_LAYERS};
use crate::family::{Architecture, Delta, DeltaInputs, Switch};
use crate::weights::Tensors;
use crate::{DeltaShape, DeltaSpec, NormSpec, Result};

/// They name the activations after the convolution and of the gate.
const ACTIVATIONS: [&str; 2] = ["hidden_act", "output_gate_type"];

impl Architecture {
    /// MLX adds the offset to the norms' weights when it moves the convolutions' taps to the middle axis.
    pub(in crate::family) fn stored_in(self, tensors: &Tensors) -> Self {
        let Some(delta) = &self.family.delta else { return self };
        let is_converted = tensors.iter().any(|(name, tensor)| {
            name.ends_with(delta.convolution) && matches!(tensor.shape[..], [_, (2..), 1])
        });
        if is_converted { Self { norm_offset: 0.0, ..self } } else { self }
    }

    fn delta_shape(&self) -> Result<DeltaShape> {
        const VALUE_HEADS: &str = "linear_num_value_heads";
        let config = &self.config;
        let key_heads = config.required_size("linear_num_key_heads", MAX_HEADS)?;
        let value_heads = config.required_size(VALUE_HEADS, MAX_HEADS)?;
        if !value_heads.is_multiple_of(key_heads) {
            let expected = format!("a multiple of `linear_num_key_heads`, {key_heads}");
            return Err(config.invalid(VALUE_HEADS, expected));
        }
        Ok(DeltaShape {
            key_heads,
            value_heads,
            key_size: config.required_size("linear_key_head_dim", MAX_HEAD_SIZE)?,
            value_size: config.required_size("linear_value_head_dim", MAX_HEAD_SIZE)?,
        })
    }

    /// With one tap, MLX's layout could not be told from the usual one.
    fn taps(&self) -> Result<usize> {
        const KEY: &str = "linear_conv_kernel_dim";
        match self.config.required_size(KEY, MAX_HEAD_SIZE)? {
            taps @ 2..=DeltaShape::MAX_TAPS => Ok(taps),
            _ => Err(self.config.unsupported(KEY, format!("2 to {} taps", DeltaShape::MAX_TAPS))),
        }
    }
}

impl Layer<'_> {
    pub(super) fn follows(&self, delta: &Delta) -> Result<bool> {
        let config = &self.model.config;
        Ok(match config.texts("layer_types")? {
            Some(types) => types.get(self.index) != Some(&FULL),
            None => {
                let every = config.required_size(delta.attention_every, MAX_LAYERS)?;
                !(self.index + 1).is_multiple_of(every)
            }
        })
    }

    pub(super) fn delta(&self, delta: &Delta) -> Result<DeltaSpec> {
        let Self { model, hidden_size, .. } = *self;
        for key in ACTIVATIONS {
            if !matches!(model.config.text(key)?, None | Some("silu" | "swish")) {
                return Err(model.config.unsupported(key, "linear attention's activation: silu"));
            }
        }
        let shape = model.delta_shape()?;
        let (keys, values, heads) = (shape.key_width(), shape.value_width(), shape.value_heads);
        let input = |module, rows| self.projection(module, [rows, hidden_size], Switch::Off);
        let ([query, key, value, gate], [strength, step]) = match delta.inputs {
            DeltaInputs::ByKind { vectors, gate, strength, step } => {
                let [query, key, value] =
                    input(vectors, shape.channels())?.split([keys, keys, values]);
                let scalars = [input(strength, heads)?, input(step, heads)?];
                ([query, key, value, input(gate, values)?], scalars)
            }
            DeltaInputs::ByKeyHead { vectors, scalars } => {
                let of_head = |size| size / shape.key_heads;
                let vectors = input(vectors, shape.channels() + values)?;
                let scalars = input(scalars, 2 * heads)?.split([of_head(heads); 2]);
                (vectors.split([keys, keys, values, values].map(of_head)), scalars)
            }
        };
        Ok(DeltaSpec {
            shape,
            query,
            key,
            value,
            gate,
            strength,
            step,
            convolution: self.vector(delta.convolution, shape.channels() * model.taps()?),
            log_rates: self.vector(delta.log_rates, heads),
            step_biases: self.vector(delta.step_biases, heads),
            norm: NormSpec { offset: 0.0, ..model.norm(&self.name(delta.norm), shape.value_size)? },
            output: self.projection(delta.output, [hidden_size, values], Switch::Off)?,
        })
    }
}

//! The heads and tensors of latent attention.

use super::attention::{MAX_HEAD_SIZE, MAX_HEADS};
use super::{Layer, MAX_HIDDEN_SIZE};
use crate::family::Switch;
use crate::{
    Expansion, LatentShape, LatentSpec, NormSpec, ProjectionSpec, Result, RopeScaling, RopeSpec,
};

/// transformers gives the two inner norms this, whatever the settings say.
const EPSILON: f32 = 1e-6;

impl Layer<'_> {
    pub(super) fn latent(&self) -> Result<LatentSpec> {
        let Self { model, hidden_size, .. } = *self;
        let (shape, family) = (self.latent_shape()?, model.family);
        let queries = shape.heads * shape.key_size();
        let input = |module, rows| {
            self.projection(module, [rows, hidden_size], family.query_key_value_bias)
        };
        let norm = |tensor, size| NormSpec::new(self.name(tensor), size, EPSILON);
        let (query, query_expansion) = match model.config.size("q_lora_rank", MAX_HIDDEN_SIZE)? {
            None => {
                (self.projection("self_attn.q_proj", [queries, hidden_size], Switch::Off)?, None)
            }
            Some(rank) => {
                let second = self.projection("self_attn.q_b_proj", [queries, rank], Switch::Off)?;
                let norm = norm("self_attn.q_a_layernorm.weight", rank);
                (input("self_attn.q_a_proj", rank)?, Some((norm, second)))
            }
        };
        let rope = self.rope(shape.rotary_size)?;
        if rope.rotary_size != shape.rotary_size {
            return Err(model
                .config
                .unsupported("partial_rotary_factor", "only 1, in latent attention"));
        }
        let output_shape = [hidden_size, shape.heads * shape.value_size];
        Ok(LatentSpec {
            shape,
            query,
            query_expansion,
            latent: input("self_attn.kv_a_proj_with_mqa", shape.kept_size())?,
            latent_norm: norm("self_attn.kv_a_layernorm.weight", shape.latent_size),
            expansion: self.expansion(shape),
            output: self.projection("self_attn.o_proj", output_shape, family.output_bias)?,
            scale: self.stretch_gain(&rope)?.powi(2) / (shape.key_size() as f32).sqrt(),
            rope,
        })
    }

    fn latent_shape(&self) -> Result<LatentShape> {
        const ROTARY: &str = "qk_rope_head_dim";
        let config = &self.model.config;
        let size = |key| config.required_size(key, MAX_HEAD_SIZE);
        if !size(ROTARY)?.is_multiple_of(2) {
            return Err(config.invalid(ROTARY, "an even number"));
        }
        Ok(LatentShape {
            heads: config.required_size("num_attention_heads", MAX_HEADS)?,
            latent_size: size("kv_lora_rank")?,
            plain_size: size("qk_nope_head_dim")?,
            rotary_size: size(ROTARY)?,
            value_size: size("v_head_dim")?,
        })
    }

    /// MLX stores the keys' matrices apart, as decode uses them.
    fn expansion(&self, shape: LatentShape) -> Expansion {
        let LatentShape { heads, latent_size, plain_size, value_size, .. } = shape;
        let weight = |module, shape| {
            ProjectionSpec::new(self.name(&format!("self_attn.{module}.weight")), shape, false)
        };
        let keys = weight("embed_q", [latent_size, plain_size]);
        if !(self.is_stored)(&keys.weight.name) {
            let rows = heads * (plain_size + value_size);
            return Expansion::Joined(weight("kv_b_proj", [rows, latent_size]).weight);
        }
        let both = [keys, weight("unembed_out", [value_size, latent_size])];
        let of_head = |head| both.clone().map(|all| all.of_stack(head, heads).weight);
        Expansion::ByHead((0..heads).map(of_head).collect())
    }

    /// What a stretched context multiplies whole queries and keys by, and not only their turned parts.
    fn stretch_gain(&self, rope: &RopeSpec) -> Result<f32> {
        let settings = self.rope_settings()?;
        let factor = match rope.scaling {
            RopeScaling::None => 1.0,
            RopeScaling::Yarn { factor, .. } => factor,
            _ => settings.positive("factor")?.unwrap_or(1.0),
        };
        Ok(1.0 + 0.1 * settings.nonzero("mscale_all_dim")?.unwrap_or(0.0) * factor.max(1.0).ln())
    }
}

//! Each layer's RoPE, and the context that those allow.

use super::attention::{FULL, SLIDING};
use super::{Layer, MAX_LAYERS};
use crate::config::{MAX_CONTEXT, read_rope};
use crate::family::{Architecture, Unrotated};
use crate::{LayerSpec, Result, RopeScaling, RopeSpec};

impl Architecture {
    /// YaRN is turned on by editing a config, whose stated context then stays the original one.
    /// LongRoPE turns all positions anew once a sequence outgrows its original context, which no
    /// cache can follow.
    pub(super) fn max_context(&self, layers: &[LayerSpec]) -> Result<usize> {
        let stated = self.config.required_size("max_position_embeddings", MAX_CONTEXT)?;
        let scalings = layers.iter().filter_map(LayerSpec::attention).map(|it| it.rope.scaling);
        let context = scalings.fold(stated, |context, scaling| match scaling {
            RopeScaling::Yarn { factor, original_context, .. } => {
                context.max((f64::from(factor) * original_context as f64) as usize)
            }
            RopeScaling::PerPair { original_context, .. } => context.min(original_context),
            _ => context,
        });
        Ok(context.min(MAX_CONTEXT))
    }

    pub(super) fn is_unrotated(&self, layer: usize) -> Result<bool> {
        let Some(Unrotated { zeros, every }) = self.family.unrotated else { return Ok(false) };
        match self.config.indices(zeros)? {
            Some(list) => (list.get(layer).map(|&entry| entry == 0))
                .ok_or_else(|| self.config.invalid(zeros, "a list with an entry for each layer")),
            None => Ok((layer + 1).is_multiple_of(self.config.required_size(every, MAX_LAYERS)?)),
        }
    }
}

impl Layer<'_> {
    pub(super) fn rope(&self, head_size: usize) -> Result<RopeSpec> {
        let Self { model, window, .. } = *self;
        let (layer_type, local_theta) =
            if window.is_some() { (SLIDING, model.family.local_theta) } else { (FULL, None) };
        let mut rope = read_rope(&model.config, layer_type, local_theta, head_size)?;
        if model.is_unrotated(self.index)? {
            rope.scaling = RopeScaling::Proportional { turning_pairs: 0, factor: 1.0 };
        }
        Ok(rope)
    }
}

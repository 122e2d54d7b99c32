//! Each layer's RoPE, and the context that those allow.

use super::Layer;
use super::attention::{FULL, SLIDING};
use crate::config::{Config, MAX_CONTEXT, parse};
use crate::family::{Architecture, Rotation, Unrotated};
use crate::{LayerSpec, QueryGrowth, Result, RopeScaling, RopeSpec};

impl Architecture {
    /// YaRN is turned on by editing a config, whose stated context then stays the original one.
    /// LongRoPE turns all positions anew once a sequence outgrows its original context, which no
    /// cache can follow.
    pub(super) fn max_context(&self, layers: &[LayerSpec]) -> Result<usize> {
        let stated = self.config.required_size("max_position_embeddings", MAX_CONTEXT)?;
        let scalings =
            layers.iter().filter_map(|layer| layer.mixer.rope()).map(|rope| rope.scaling);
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
        let Some(Unrotated { zeros, every }) = self.family.rotation.unrotated else {
            return Ok(false);
        };
        match self.config.typed(zeros, "a list of numbers", parse::<Vec<f64>>)? {
            Some(list) => (list.get(layer).map(|&entry| entry == 0.0))
                .ok_or_else(|| self.config.invalid(zeros, "a list with an entry for each layer")),
            None => self.is_among(every, layer),
        }
    }
}

impl Layer<'_> {
    pub(super) fn rope(&self, head_size: usize) -> Result<RopeSpec> {
        const SHARE: &str = "partial_rotary_factor";
        let (model, mut settings) = (self.model, self.rope_settings()?);
        let Rotation { interleaved, size, sections, query_growth, .. } = model.family.rotation;
        let size = size.filter(|_| settings.get(SHARE).or(model.config.get(SHARE)).is_none());
        if let Some(size) = size.map_or(Ok(None), |key| model.config.size(key, head_size))? {
            // The half keeps the share from being rounded down to the size before.
            settings = settings.with(SHARE, ((size as f64 + 0.5) / head_size as f64).into());
        }
        let rope = RopeSpec {
            is_interleaved: model.is_on(interleaved)?,
            sections: sections
                .map(|(key, usual)| read_sections(&settings, key, usual))
                .transpose()?,
            query_growth: query_growth.map_or(Ok(None), |key| read_growth(&settings, key))?,
            ..model.config.rope_from(&settings, head_size)?
        };
        Ok(if model.is_unrotated(self.index)? { rope.unrotated() } else { rope })
    }

    pub(super) fn rope_settings(&self) -> Result<Config> {
        match self.window {
            Some(_) => {
                self.model.config.rope_settings(SLIDING, self.model.family.rotation.local_theta)
            }
            None => self.model.config.rope_settings(FULL, None),
        }
    }
}

fn read_sections(rope: &Config, key: &str, usual: [usize; 3]) -> Result<[usize; 2]> {
    let [_, lines, columns] = rope.typed(key, "three whole numbers", parse)?.unwrap_or(usual);
    Ok([lines, columns])
}

fn read_growth(rope: &Config, key: &str) -> Result<Option<QueryGrowth>> {
    let period = || rope.required_size("original_max_position_embeddings", MAX_CONTEXT);
    rope.nonzero(key)?.map(|rate| Ok(QueryGrowth { rate, period: period()? })).transpose()
}

//! RoPE settings, in the spellings of transformers 4 and 5.

use super::{Config, MAX_CONTEXT, parse};
use crate::{Result, RopeScaling, RopeSpec};

const THETA: &str = "rope_theta";

impl Config {
    /// The rotation of heads of `head_size` in one kind of layer, such as `full_attention`. It reads the
    /// spellings of transformers 4 and 5.
    pub fn rope(&self, layer_type: &str, head_size: usize) -> Result<RopeSpec> {
        self.rope_from(&self.rope_settings(layer_type, None)?, head_size)
    }

    /// `local_theta` names the older setting that gives these layers an unscaled rotation of their
    /// own, in the families that have one.
    pub(crate) fn rope_settings(
        &self,
        layer_type: &str,
        local_theta: Option<&str>,
    ) -> Result<Self> {
        let mut rope = Self::default();
        if let Some(parameters) = self.section("rope_parameters")? {
            if parameters.settings.values().any(|value| value.is_object()) {
                rope = parameters.section(layer_type)?.unwrap_or_default();
            } else if local_theta.is_none() {
                rope = parameters;
            }
        }
        // As in transformers, the older spelling wins: users add it to a config to stretch a model.
        if let (Some(scaling), None) = (self.section("rope_scaling")?, local_theta) {
            if scaling.get("type").is_some() {
                rope.settings.remove("rope_type");
            }
            rope.settings.extend(scaling.settings);
        }
        if rope.get(THETA).is_none() {
            rope = rope.with(THETA, self.required_positive(local_theta.unwrap_or(THETA))?.into());
        }
        Ok(rope)
    }

    pub(crate) fn rope_from(&self, rope: &Self, head_size: usize) -> Result<RopeSpec> {
        let theta = rope.required_positive(THETA)?;
        let size = rotary_size(self, rope, head_size)?;
        let scaling = scaling(self, rope, size)?;
        // Proportional RoPE pairs the halves of the whole head, however few of the pairs turn.
        let is_proportional = matches!(scaling, RopeScaling::Proportional { .. });
        Ok(RopeSpec::new(if is_proportional { head_size } else { size }, theta, scaling))
    }

    /// A positive number, where transformers reads a zero as unset.
    pub(crate) fn nonzero(&self, key: &str) -> Result<Option<f32>> {
        match self.get(key).and_then(|value| value.as_f64()) {
            Some(0.0) => Ok(None),
            _ => self.positive(key),
        }
    }
}

fn rotary_size(config: &Config, rope: &Config, head_size: usize) -> Result<usize> {
    const KEY: &str = "partial_rotary_factor";
    let owner = if rope.get(KEY).is_some() { rope } else { config };
    let size = (head_size as f32 * owner.positive(KEY)?.unwrap_or(1.0)) as usize;
    if size == 0 || size > head_size || !size.is_multiple_of(2) {
        let expected = format!("a share of the head size {head_size} that is an even number");
        return Err(owner.invalid(KEY, expected));
    }
    Ok(size)
}

fn scaling(config: &Config, rope: &Config, rotary_size: usize) -> Result<RopeScaling> {
    let key = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
    match rope.text(key)? {
        None if rope.get("factor").is_some() => {
            Err(rope.invalid("rope_type", "given beside a scaling `factor`"))
        }
        None | Some("default") => Ok(RopeScaling::None),
        Some("linear") => Ok(RopeScaling::Linear { factor: rope.required_positive("factor")? }),
        Some("llama3") => llama3(config, rope),
        Some("longrope" | "su") => longrope(config, rope, rotary_size / 2),
        // Early Phi-3 checkpoints call it so.
        Some("yarn") if rope.get("short_factor").is_some() => {
            longrope(config, rope, rotary_size / 2)
        }
        Some("yarn") => yarn(config, rope),
        Some("proportional") => Ok(RopeScaling::Proportional {
            turning_pairs: rotary_size / 2,
            factor: rope.positive("factor")?.unwrap_or(1.0),
        }),
        Some(_) => Err(rope
            .unsupported(key, "RoPE types: default, linear, llama3, yarn, longrope, proportional")),
    }
}

fn llama3(config: &Config, rope: &Config) -> Result<RopeScaling> {
    let low = rope.required_positive("low_freq_factor")?;
    let high = rope.required_positive("high_freq_factor")?;
    if high < low {
        return Err(rope.invalid("high_freq_factor", format!("at least `low_freq_factor`, {low}")));
    }
    Ok(RopeScaling::Llama3 {
        factor: rope.required_positive("factor")?,
        low_frequency_factor: low,
        high_frequency_factor: high,
        original_context: original_context(config, rope)?,
    })
}

fn yarn(config: &Config, rope: &Config) -> Result<RopeScaling> {
    let original_context = original_context(config, rope)?;
    let context = config.required_size("max_position_embeddings", MAX_CONTEXT)?;
    let factor = rope.positive("factor")?.unwrap_or(context as f32 / original_context as f32);
    let gain = |mscale: f32| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    let nonzero = |key| rope.nonzero(key);
    let amplitude = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(mscale), Some(all)) => gain(mscale) / gain(all),
        _ => gain(1.0),
    };
    Ok(RopeScaling::Yarn {
        factor,
        original_context,
        beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
        beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
        truncate: rope.flag("truncate")?.unwrap_or(true),
        amplitude: rope.positive("attention_factor")?.unwrap_or(amplitude),
    })
}

/// Only the short factors count, since the context ends where the long ones would take over.
fn longrope(config: &Config, rope: &Config, pairs: usize) -> Result<RopeScaling> {
    const KEY: &str = "short_factor";
    let is_valid = |list: &Vec<f32>| {
        list.len() == pairs && list.iter().all(|factor| factor.is_normal() && *factor > 0.0)
    };
    let Some(listed) = rope.get(KEY).and_then(parse).filter(is_valid) else {
        return Err(rope.invalid(KEY, format!("a list of {pairs} positive numbers for longrope")));
    };
    let mut factors = [1.0; RopeScaling::MAX_PAIRS];
    let too_many = || rope.unsupported(KEY, format!("up to {} factors", RopeScaling::MAX_PAIRS));
    factors.get_mut(..pairs).ok_or_else(too_many)?.copy_from_slice(&listed);

    let original_context = original_context(config, rope)?;
    let context = config.required_size("max_position_embeddings", MAX_CONTEXT)?;
    let factor = rope.positive("factor")?.unwrap_or(context as f32 / original_context as f32);
    let usual = (1.0 + factor.max(1.0).log(original_context.max(2) as f32)).sqrt();
    let amplitude = rope.positive("attention_factor")?.unwrap_or(usual);
    Ok(RopeScaling::PerPair { factors, original_context, amplitude })
}

fn original_context(config: &Config, rope: &Config) -> Result<usize> {
    const KEY: &str = "original_max_position_embeddings";
    match config.size(KEY, MAX_CONTEXT)?.or(rope.size(KEY, MAX_CONTEXT)?) {
        Some(context) => Ok(context),
        None => config.required_size("max_position_embeddings", MAX_CONTEXT),
    }
}

//! The keys and tensors that describe RoPE.

use serde_json::{Value, json};

use super::settings::Settings;
use crate::Result;

/// Divides each pair's frequency. The converter makes it of `llama3` and `proportional` RoPE.
pub(super) const FACTORS: &str = "rope_freqs.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
/// The tensors that are settings.
pub(super) const TENSORS: [&str; 3] = [FACTORS, SHORT_FACTORS, "rope_factors_long.weight"];

const USUAL_THETA: f64 = 10_000.0;
const TYPE: &str = "rope.scaling.type";

impl Settings<'_> {
    /// Sets one rotation for all layers, with any `further` settings of the family's.
    pub(super) fn rope(&mut self, further: Value) -> Result<()> {
        let mut rope = self.scaling()?;
        rope["rope_theta"] = self.theta("rope.freq_base")?.into();
        for (setting, value) in further.as_object().into_iter().flatten() {
            rope[setting] = value.clone();
        }
        self.set("rope_scaling", rope);
        let context = self.size("rope.scaling.original_context_length")?;
        self.set("original_max_position_embeddings", context);
        // The half keeps the share from being rounded down to the size before.
        let size = self.size("rope.dimension_count")?.filter(|&size| size != self.head_size);
        self.set("partial_rotary_factor", size.map(|it| (it as f64 + 0.5) / self.head_size as f64));
        Ok(())
    }

    pub(super) fn theta(&self, key: &str) -> Result<f64> {
        Ok(self.number(key)?.unwrap_or(USUAL_THETA))
    }

    fn scaling(&self) -> Result<Value> {
        let number = |key: &str| self.number(&format!("rope.scaling.{key}"));
        let factor = number("factor")?.or(self.number("rope.scale_linear")?);
        let amplitude = number("attn_factor")?;
        let factors = self.factors(SHORT_FACTORS)?.or(self.factors(FACTORS)?);
        Ok(match (self.text(TYPE)?, factor, factors) {
            (None | Some("none" | "longrope"), None, Some(factors)) => json!({
                "rope_type": "longrope",
                "short_factor": factors,
                "attention_factor": amplitude.unwrap_or(1.0),
            }),
            (Some("none"), _, None) | (None | Some("linear"), None, None) => {
                json!({ "rope_type": "default" })
            }
            (None | Some("linear"), _, None) => json!({ "rope_type": "linear", "factor": factor }),
            (Some("yarn"), _, None) => json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": number("original_context_length")?,
                "attention_factor": number("yarn_attn_factor")?.or(amplitude),
                "beta_fast": number("yarn_beta_fast")?,
                "beta_slow": number("yarn_beta_slow")?,
            }),
            _ => return Err(self.unsupported(TYPE, "none, linear, yarn, or a tensor of factors")),
        })
    }
}

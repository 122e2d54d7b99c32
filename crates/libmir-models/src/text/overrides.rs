use std::hash::{BuildHasher, RandomState};

use libmir_runtime::Result;
use libmir_runtime::backend::{Penalties, Sampling};

use super::SamplingDefaults;

/// A user's sampling settings. Those that are `None` come from the model's [`SamplingDefaults`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingOverrides {
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps every token.
    pub top_k: Option<usize>,
    /// 1 keeps every token.
    pub top_p: Option<f32>,
    /// 0 keeps every token.
    pub min_p: Option<f32>,
    /// 1 changes nothing.
    pub repetition_penalty: Option<f32>,
    /// Default: 0.
    pub presence_penalty: f32,
    /// Default: 0.
    pub frequency_penalty: f32,
    /// Default: a new one for each call of [`sampling`](Self::sampling).
    pub seed: Option<u64>,
}

impl SamplingOverrides {
    /// How tokens are drawn. A greedy model stays so, unless a temperature, top-k, top-p or min-p
    /// is given.
    pub fn sampling(&self, model: &SamplingDefaults) -> Result<Sampling> {
        let samples =
            model.do_sample || self.top_k.is_some() || self.top_p.or(self.min_p).is_some();
        let sampling = Sampling::new(
            self.temperature.unwrap_or(if samples { model.temperature } else { 0.0 }),
            self.top_k.unwrap_or(model.top_k),
            self.top_p.unwrap_or(model.top_p),
            self.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
        )?;
        sampling.with_min_p(self.min_p.unwrap_or(model.min_p))
    }

    /// The penalties, which also apply to a greedy model.
    pub fn penalties(&self, model: &SamplingDefaults) -> Result<Penalties> {
        let repetition = self.repetition_penalty.unwrap_or(model.repetition_penalty);
        Penalties::new(repetition, self.presence_penalty, self.frequency_penalty)
    }
}

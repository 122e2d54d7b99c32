use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use libmir_models::text::SamplingDefaults;
use libmir_runtime::backend::Sampling;

use crate::terminal::note;

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// 0 always takes the best token [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among the K best tokens, or all for 0 [default: the model's]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<usize>,
    /// Sample among the best tokens that hold this share of the probability [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    seed: Option<u64>,
}

impl SamplingArgs {
    /// Refuses flags out of range, before a model is fetched.
    pub fn check(&self) -> Result<()> {
        Sampling::new(self.temperature.unwrap_or(1.0), 0, self.top_p.unwrap_or(1.0), 0)?;
        Ok(())
    }

    /// The model's settings, overridden by the flags. Asking for top-k or top-p turns sampling on.
    pub fn over(&self, model: &SamplingDefaults) -> Result<Sampling> {
        let samples = model.do_sample || self.top_k.is_some() || self.top_p.is_some();
        Ok(Sampling::new(
            self.temperature.unwrap_or(if samples { model.temperature } else { 0.0 }),
            self.top_k.unwrap_or(model.top_k),
            self.top_p.unwrap_or(model.top_p),
            self.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
        )?)
    }
}

pub fn note_unapplied(model: &SamplingDefaults) {
    if !model.unapplied.is_empty() {
        note(format_args!("the model's {} is not applied", model.unapplied.join(" and ")));
    }
}

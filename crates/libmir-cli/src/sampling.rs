//! The flags that say how tokens are chosen.

use anyhow::Result;
use libmir_models::text::{SamplingDefaults, SamplingOverrides};
use libmir_runtime::RequestOptions;
use libmir_runtime::backend::{Penalties, Sampling};

use crate::terminal::note;

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// Divides the logits; 0 always takes the best token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among the K best tokens, or all for 0
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<usize>,
    /// Sample among the best tokens that hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Sample among the tokens that are at least P times as likely as the best
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Scales down the logit of each token of the prompt and the answer; 1 changes nothing
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Taken from the logit of each token that the answer holds
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value = "0")]
    presence_penalty: f32,
    /// Taken from a token's logit for each time that the answer holds it
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value = "0")]
    frequency_penalty: f32,
    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    seed: Option<u64>,
}

/// How one request's tokens are chosen.
#[derive(Clone, Copy)]
pub struct Choice {
    pub sampling: Sampling,
    pub penalties: Penalties,
}

impl SamplingArgs {
    /// The flags alone: greedy unless one asks for sampling, and with no limit that none sets.
    pub fn alone(&self) -> Result<Choice> {
        self.over(&SamplingDefaults::default())
    }

    /// The model's settings, overridden by the flags.
    pub fn over(&self, model: &SamplingDefaults) -> Result<Choice> {
        let mut flags = SamplingOverrides::default();
        flags.temperature = self.temperature;
        flags.top_k = self.top_k;
        flags.top_p = self.top_p;
        flags.min_p = self.min_p;
        flags.repetition_penalty = self.repetition_penalty;
        flags.presence_penalty = self.presence_penalty;
        flags.frequency_penalty = self.frequency_penalty;
        flags.seed = self.seed;
        Ok(Choice { sampling: flags.sampling(model)?, penalties: flags.penalties(model)? })
    }
}

impl Choice {
    /// Whether each token is the model's own best.
    pub fn is_greedy(&self) -> bool {
        self.sampling.is_greedy() && self.penalties.is_neutral()
    }

    pub fn request(&self, max_tokens: usize) -> RequestOptions {
        let options = RequestOptions::new().with_max_tokens(max_tokens);
        options.with_sampling(self.sampling).with_penalties(self.penalties)
    }
}

/// Says which of the model's sampling settings no back end applies.
pub fn note_unapplied(model: &SamplingDefaults) {
    if !model.unapplied.is_empty() {
        note(format_args!("the model's {} is not applied", model.unapplied.join(" and ")));
    }
}

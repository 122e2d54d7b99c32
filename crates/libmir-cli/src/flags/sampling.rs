//! The flags that say how tokens are chosen.

use std::num::ParseIntError;

use libmir_models::text::{SamplingDefaults, SamplingOverrides};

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
    /// Makes sampling repeatable; -1 is no seed
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    #[arg(default_value = "-1", value_parser = parse_seed)]
    seed: i128,
}

impl SamplingArgs {
    /// Refuses flags that no model could take.
    pub fn check(&self) -> libmir_runtime::Result<()> {
        let (flags, none) = (self.overrides(), SamplingDefaults::default());
        flags.sampling(&none).and(flags.penalties(&none)).map(drop)
    }

    pub fn overrides(&self) -> SamplingOverrides {
        let mut flags = SamplingOverrides::default().with_seed(self.seed);
        flags.temperature = self.temperature;
        flags.top_k = self.top_k;
        flags.top_p = self.top_p;
        flags.min_p = self.min_p;
        flags.repetition_penalty = self.repetition_penalty;
        flags.presence_penalty = self.presence_penalty;
        flags.frequency_penalty = self.frequency_penalty;
        flags
    }
}

/// Any 64-bit integer, with or without a sign.
fn parse_seed(text: &str) -> Result<i128, ParseIntError> {
    text.parse::<i64>().map(i128::from).or_else(|_| text.parse::<u64>().map(i128::from))
}

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use libmir_models::text::{RequestOverrides, SamplingDefaults};
use libmir_runtime::RequestOptions;
use libmir_runtime::backend::MAX_CANDIDATES;

use crate::flags::{ImageArgs, ModelArgs, PoolArgs, SamplingArgs, SessionArgs};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const DEFAULT_MAX_TOKENS: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = "Settings that no flag gives are the model's.")]
#[command(mut_arg("model", |model| model.required(false).default_value(DEFAULT_MODEL)))]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub session: SessionArgs,
    #[command(flatten)]
    pub pool: PoolArgs,
    #[command(flatten)]
    pub images: ImageArgs,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    pub system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    pub raw: bool,
    /// The longest answer, in tokens [default: the model's, or else 1024]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// The tokens that an answer has before a stop token may end it
    #[arg(long, value_name = "N")]
    min_tokens: Option<usize>,
    /// Add X to the logit of the token with this id. May be repeated
    #[arg(long, value_name = "ID=X", value_delimiter = ',', value_parser = parse_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// End the answer before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Answer a file of JSON lines, each with `prompt` or `messages`, with a line of JSON each
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "image"])]
    pub prompts: Option<PathBuf>,
    /// Add to those lines each token's log-probability, and those of the N best tokens
    #[arg(long, value_name = "N", conflicts_with = "prompt")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_CANDIDATES as u64))]
    pub logprobs: Option<usize>,
    /// The user's message
    #[arg(required_unless_present = "prompts")]
    pub prompt: Option<String>,
}

impl Args {
    /// Refuses flags that no model could take.
    pub fn check(&self) -> Result<()> {
        let (flags, none) = (self.sampling.overrides(), SamplingDefaults::default());
        flags.sampling(&none).and(flags.penalties(&none))?;
        Ok(RequestOptions::check_stop_strings(&self.stop)?)
    }

    pub fn overrides(&self, is_raw: bool) -> RequestOverrides {
        let mut overrides = RequestOverrides::new().with_sampling(self.sampling.overrides());
        overrides.max_tokens = self.max_tokens.map(NonZeroUsize::get);
        overrides.default_max_tokens = Some(DEFAULT_MAX_TOKENS);
        overrides.min_tokens = self.min_tokens;
        overrides.logit_bias = self.logit_bias.clone();
        overrides.stop_strings = self.stop.clone();
        overrides.log_probabilities = self.logprobs;
        overrides.is_raw = is_raw;
        overrides
    }
}

fn parse_bias(text: &str) -> Result<(u32, f32)> {
    let (token, bias) = text.split_once('=').context("expected a token id, `=` and a number")?;
    Ok((token.trim().parse()?, bias.trim().parse()?))
}

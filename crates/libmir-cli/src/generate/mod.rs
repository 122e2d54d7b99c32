//! `mir generate`

mod batch;
mod lines;
mod output;
mod prompt;
mod service;
mod single;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use libmir_runtime::backend::MAX_CANDIDATES;

use crate::backend::DeviceArgs;
use crate::images::ImageArgs;
use crate::pool::PoolArgs;
use crate::quantize::QuantizeArgs;
use crate::sampling::SamplingArgs;
use crate::session::SessionArgs;

#[derive(clap::Args)]
#[command(after_help = "Sampling settings that no flag gives are the model's.")]
pub struct Args {
    /// A folder or a Hugging Face id
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    quantize: QuantizeArgs,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    pool: PoolArgs,
    #[command(flatten)]
    images: ImageArgs,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The longest answer, in tokens
    #[arg(long, value_name = "N", default_value = "1024")]
    max_tokens: NonZeroUsize,
    /// End the answer before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Answer a file of JSON lines, each with `prompt` or `messages`, with a line of JSON each
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "image"])]
    prompts: Option<PathBuf>,
    /// Add to those lines each token's log-probability, and those of the N best tokens
    #[arg(long, value_name = "N", conflicts_with = "prompt")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_CANDIDATES as u64))]
    logprobs: Option<usize>,
    /// The user's message
    #[arg(required_unless_present = "prompts")]
    prompt: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    // Flags out of range are refused before a model is fetched.
    args.sampling.alone()?;
    match &args.prompts {
        Some(path) => batch::run(args, path),
        None => single::run(args, args.prompt.as_deref().unwrap_or_default()),
    }
}

//! `mir logits`

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, tensor::TensorView};

use crate::backend::DeviceArgs;
use crate::quantize::QuantizeArgs;
use crate::session::{SessionArgs, limits};
use crate::source::{self, Needs, locate};

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a Hugging Face id
    #[arg(long)]
    model: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    quantize: QuantizeArgs,
    #[command(flatten)]
    session: SessionArgs,
    /// Token ids, as in 1,2,3
    #[arg(long, required = true, value_delimiter = ',', allow_negative_numbers = true)]
    #[arg(value_parser = |id: &str| id.trim().parse::<u32>())]
    tokens: Vec<u32>,
    /// How many tokens go through prefill; the rest are decoded one by one [default: all]
    #[arg(long, value_name = "N")]
    prefill: Option<usize>,
    /// The safetensors file to write, with F32 `logits`: a row for each token
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let count = args.tokens.len();
    let prefill = args.prefill.unwrap_or(count);
    ensure!(prefill <= count, "--prefill is {prefill}, but there are only {count} tokens");

    let checkpoint = args.quantize.apply(source::open(locate(&args.model, Needs::Weights)?)?)?;
    let defaults = args.session.options();
    let options =
        defaults.with_capacity(1, count).with_max_rows(prefill.clamp(1, defaults.max_rows));
    limits(&checkpoint, &options)?.check_tokens(&args.tokens)?;

    let (model, _) = args.device.start()?.load(&checkpoint)?;
    let mut session = model.session(options)?;
    let (prompt, rest) = args.tokens.split_at(prefill);
    let steps = prompt.chunks(options.max_rows).chain(rest.chunks(1));
    let mut logits = Vec::new();
    for step in session.logits_by_step(steps)? {
        logits.extend(step?);
    }

    let shape = vec![count, checkpoint.spec().vocabulary];
    let tensor = TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(&logits))?;
    fs::write(&args.out, safetensors::serialize([("logits", tensor)], None)?)
        .with_context(|| format!("cannot write {}", args.out.display()))
}

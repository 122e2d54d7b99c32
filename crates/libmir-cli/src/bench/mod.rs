//! `mir bench`

mod report;
mod routing;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use libmir_models::{Checkpoint, DecoderSpec};
use libmir_runtime::SessionOptions;

use self::report::{Cell, GpuFigures, Report};
use self::workload::Workload;
use crate::backend::{DeviceArgs, limits};
use crate::cuda::Gpu;
use crate::footprint::Footprint;
use crate::quantize::QuantizeArgs;
use crate::source::{self, Needs, locate};
use crate::terminal::progress_bar;

const DEFAULT_PREFILL: [usize; 2] = [2048, 8192];
/// The longest prefill chunk.
const MAX_ROWS: usize = 8192;
/// Enough that starting and ending the plain read takes no measurable part of it.
const READ_BYTES: usize = 8 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a Hugging Face id
    #[arg(long)]
    model: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    quantize: QuantizeArgs,
    /// Use random weights, so that config.json is enough
    #[arg(long)]
    random_weights: bool,
    /// Batch sizes to decode, or 0 for none
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,8")]
    batch: Vec<usize>,
    /// Tokens in each sequence before decoding starts
    #[arg(long, value_name = "N", default_value = "128")]
    prompt: NonZeroUsize,
    /// Tokens to decode for each sequence
    #[arg(long, value_name = "N", default_value = "256")]
    generate: NonZeroUsize,
    /// Prompt lengths to prefill, or 0 for none [default: 2048,8192, where the context allows]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    prefill: Option<Vec<usize>>,
    /// Timed runs of each cell, after one to warm up; the median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Write a line of JSON for each cell, not a table
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let checkpoint = if args.random_weights {
        Checkpoint::random(locate(&args.model, Needs::Config)?, 0)?
    } else {
        source::open(locate(&args.model, Needs::Weights)?)?
    };
    let checkpoint = args.quantize.apply(checkpoint)?;
    let workloads = workloads(args, checkpoint.spec())?;
    let options = session_options(&workloads);
    limits(&checkpoint, &options)?.check_context(options.max_context)?;

    let device = args.device.start()?;
    let model = device.load(&checkpoint)?;
    let mut session = model.session(options)?;
    session.warm_up()?;
    let bar = progress_bar("timing".into(), "{pos}/{len}")?;
    bar.set_length(workloads.len() as u64);
    let is_routed = checkpoint.spec().layers.iter().any(|l| l.feed_forward.routed().is_some());
    let mut cells = Vec::new();
    for workload in bar.wrap_iter(workloads.into_iter()) {
        let time = workload.median_time(&mut session, args.runs)?;
        let has_routing = is_routed && workload.is_decode() && device.gpu().is_some();
        let routing = if has_routing { workload.routing(&mut session)? } else { None };
        cells.push(Cell { workload, time, routing });
    }

    let (weights, kv) = (model.device_bytes(), session.device_kv_bytes());
    let gpu = device.gpu().map(|gpu| gpu_figures(gpu, weights, kv)).transpose()?;
    let footprint = Footprint::new(&checkpoint)?;
    let report = Report { footprint, device: device.name(), gpu, cells };
    if args.json { report.print_json() } else { report.print_table() }
}

fn workloads(args: &Args, spec: &DecoderSpec) -> Result<Vec<Workload>> {
    let fitting = DEFAULT_PREFILL.into_iter().filter(|&length| length <= spec.max_context);
    let lengths = args.prefill.clone().unwrap_or_else(|| fitting.collect());
    let (prompt, generate) = (args.prompt.get(), args.generate.get());

    let decode = args.batch.iter().map(|&batch| Workload { batch, prompt, generate });
    let prefill = lengths.into_iter().map(|prompt| Workload { batch: 1, prompt, generate: 0 });
    let workloads: Vec<_> = decode.chain(prefill).filter(|w| w.batch > 0 && w.prompt > 0).collect();

    let batch = workloads.iter().map(|workload| workload.batch).max();
    let batch = batch.context("there is nothing to time: give --batch or --prefill a size")?;
    ensure!(batch <= MAX_ROWS, "--batch is {batch}, but must be at most {MAX_ROWS}");
    Ok(workloads)
}

/// One session serves every cell, as it would in an engine.
fn session_options(workloads: &[Workload]) -> SessionOptions {
    let options = SessionOptions::new();
    let most = |size: &dyn Fn(&Workload) -> usize| workloads.iter().map(size).max().unwrap_or(1);
    options
        .with_max_sequences(most(&|w| w.batch))
        .with_max_rows(most(&|w| w.prompt.max(w.batch)).min(MAX_ROWS))
        .with_max_context(most(&Workload::length))
        .with_page_count(most(&|w| w.length().div_ceil(options.page_size).saturating_mul(w.batch)))
}

fn gpu_figures(gpu: &Gpu, weight_bytes: usize, kv_bytes: usize) -> Result<GpuFigures> {
    // Memory comes first, since the plain read allocates a buffer of its own.
    let memory = gpu.memory_use()?;
    Ok(GpuFigures {
        kernels: gpu.kernels(),
        weight_bytes,
        kv_bytes,
        pool_overhead_bytes: memory.pool_peak.saturating_sub(weight_bytes + kv_bytes),
        driver_overhead_bytes: memory.driver.saturating_sub(weight_bytes + kv_bytes),
        read_bytes_per_second: gpu.read_bandwidth(READ_BYTES)?,
    })
}

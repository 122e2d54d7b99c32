//! `mir bench`

mod cells;
mod profile;
mod report;
mod routing;
mod timing;
mod watched;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use libmir_models::Checkpoint;
use libmir_runtime::SessionOptions;

use self::cells::CellArgs;
use self::report::{Cell, GpuFigures, Report, Setup};
use self::timing::Timer;
use self::workload::Workload;
use crate::backend::DeviceArgs;
use crate::cuda::{self, Gpu};
use crate::footprint::Footprint;
use crate::quantize::QuantizeArgs;
use crate::sampling::SamplingArgs;
use crate::session::{SessionArgs, limits};
use crate::source::{self, Needs, locate};
use crate::terminal::{note, progress_bar};

/// Enough that starting and ending the plain read takes no measurable part of it.
const READ_BYTES: usize = 8 << 30;

#[derive(clap::Args)]
#[command(after_help = "Steps are greedy unless a flag asks for sampling.")]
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
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Add the time, bytes and gaps of each kernel of a step. Needs a GPU and CUPTI
    #[arg(long)]
    profile: bool,
    /// Timed runs of each cell, after one to warm up; the median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Write a line of JSON for each cell, not a table
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let choice = args.sampling.alone()?;
    let checkpoint = open(args)?;
    let spec = checkpoint.spec();
    let workloads = args.cells.workloads(spec.max_context)?;
    let options = session_options(args.session.options(), &workloads);
    let longest = workloads.iter().map(Workload::length).max().unwrap_or(1);
    limits(&checkpoint, &options.with_page_count(1))?.check_context(longest)?;

    let device = args.device.start()?;
    if args.profile {
        ensure!(device.gpu().is_some(), "--profile needs a GPU");
        cuda::check_profiler()?;
    }
    let (model, load) = device.load(&checkpoint)?;
    let mut session = model.session(options)?;
    let is_routed = spec.layers.iter().any(|layer| layer.feed_forward.routed().is_some());
    let has_routing = is_routed && device.gpu().is_some();
    let timer = Timer { session: &mut session, choice, runs: args.runs, has_routing };
    let cells = measure(timer, workloads, args.profile)?;

    let (weights, kv) = (model.device_bytes(), session.device_kv_bytes());
    let gpu = device.gpu().map(|gpu| gpu_figures(gpu, weights, kv)).transpose()?;
    let setup = Setup::new(device.name(), &args.session, choice, load);
    let footprint = Footprint::new(&checkpoint)?.with_kv_element(options.kv_element);
    let report = Report { footprint, setup, gpu, cells };
    if args.json { report.print_json() } else { report.print_table() }?;
    note(load);
    Ok(())
}

fn open(args: &Args) -> Result<Checkpoint> {
    args.quantize.apply(if args.random_weights {
        Checkpoint::random(locate(&args.model, Needs::Config)?, 0)?
    } else {
        source::open(locate(&args.model, Needs::Weights)?)?
    })
}

/// One session serves every cell, as it would in a server.
fn session_options(options: SessionOptions, workloads: &[Workload]) -> SessionOptions {
    let most = |size: &dyn Fn(&Workload) -> usize| workloads.iter().map(size).max().unwrap_or(1);
    // A step is still in flight when the clock stops.
    let length = |workload: &Workload| workload.length().saturating_add(1);
    options
        .with_max_sequences(most(&|it| it.batch))
        .with_max_rows(most(&Workload::rows))
        .with_max_context(most(&length))
        .with_page_count(most(&|it| {
            length(it).div_ceil(options.page_size).saturating_mul(it.batch)
        }))
}

fn measure(mut timer: Timer, workloads: Vec<Workload>, profile: bool) -> Result<Vec<Cell>> {
    let bar = progress_bar("timing".into(), "{pos}/{len}")?;
    bar.set_length(workloads.len() as u64);
    let mut cells = Vec::new();
    for workload in bar.wrap_iter(workloads.into_iter()) {
        let (timing, routing) = timer.measure(workload)?;
        cells.push(Cell { workload, timing, routing, kernels: None });
    }
    // Once attached, the profiler slows every launch. So it comes after all timing.
    for cell in cells.iter_mut().filter(|_| profile) {
        cell.kernels = Some(profile::trace(timer.session, cell.workload, timer.choice)?);
    }
    Ok(cells)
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

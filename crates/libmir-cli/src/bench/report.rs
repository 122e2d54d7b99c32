use std::time::Duration;

use anyhow::Result;
use indicatif::DecimalBytes;
use serde::Serialize;

use super::routing::Routing;
use super::workload::Workload;
use crate::footprint::Footprint;
use crate::terminal::{print, print_field};

pub struct Report<'a> {
    pub footprint: Footprint<'a>,
    pub device: &'a str,
    pub gpu: Option<GpuFigures>,
    pub cells: Vec<Cell>,
}

pub struct Cell {
    pub workload: Workload,
    pub time: Duration,
    pub routing: Option<Routing>,
}

#[derive(Serialize)]
pub struct GpuFigures {
    pub kernels: &'static str,
    pub read_bytes_per_second: f64,
    pub weight_bytes: usize,
    pub kv_bytes: usize,
    /// The pool's peak, beyond weights and KV pages.
    pub pool_overhead_bytes: usize,
    /// All that the driver counts as used, beyond weights and KV pages.
    pub driver_overhead_bytes: usize,
}

#[derive(Serialize)]
struct Row<'a> {
    phase: &'static str,
    batch: usize,
    prompt: usize,
    generate: usize,
    tokens_per_second: f64,
    seconds: f64,
    bytes_per_step: Option<u64>,
    bytes_per_second: Option<f64>,
    share_of_read: Option<f64>,
    experts_per_step: Option<f64>,
    experts_per_run: Option<f64>,
    device: &'a str,
    #[serde(flatten)]
    gpu: Option<&'a GpuFigures>,
}

impl Report<'_> {
    pub fn print_json(&self) -> Result<()> {
        self.rows().try_for_each(|row| print(serde_json::to_string(&row)? + "\n"))
    }

    pub fn print_table(&self) -> Result<()> {
        let is_routed = self.cells.iter().any(|cell| cell.routing.is_some());
        print_cells(["phase", "batch", "prompt", "tokens/s", "bytes/step", "GB/s", "of read"])?;
        print(if is_routed { "  experts a layer\n" } else { "\n" })?;
        for row in self.rows() {
            let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
            print_cells([
                row.phase,
                &row.batch.to_string(),
                &row.prompt.to_string(),
                &format!("{:.1}", row.tokens_per_second),
                &or_dash(row.bytes_per_step.map(|bytes| DecimalBytes(bytes).to_string())),
                &or_dash(row.bytes_per_second.map(|rate| format!("{:.1}", rate / 1e9))),
                &or_dash(row.share_of_read.map(|share| format!("{:.1}%", share * 100.0))),
            ])?;
            if let Some((step, run)) = row.experts_per_step.zip(row.experts_per_run) {
                print(format_args!("  {step:.1} a step, {run:.1} in all"))?;
            }
            print("\n")?;
        }
        print("\n")?;
        print_field("device", self.device)?;
        self.gpu.as_ref().map_or(Ok(()), GpuFigures::print)
    }

    fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.cells.iter().map(|cell| self.row(cell))
    }

    fn row(&self, cell: &Cell) -> Row<'_> {
        let (workload, seconds) = (cell.workload, cell.time.as_secs_f64());
        let Workload { batch, prompt, generate } = workload;
        let experts_per_step = cell.routing.map(|routing| routing.experts_per_step);
        let mean_context = prompt + generate.div_ceil(2);
        let bytes_per_step = workload
            .is_decode()
            .then(|| self.footprint.decode_step_bytes(batch, mean_context, experts_per_step));
        let bytes_per_second = bytes_per_step.map(|bytes| bytes as f64 * generate as f64 / seconds);
        let read_rate = self.gpu.as_ref().map(|gpu| gpu.read_bytes_per_second);
        Row {
            phase: if workload.is_decode() { "decode" } else { "prefill" },
            batch,
            prompt,
            generate,
            tokens_per_second: workload.timed_tokens() as f64 / seconds,
            seconds,
            bytes_per_step,
            bytes_per_second,
            share_of_read: bytes_per_second.zip(read_rate).map(|(rate, read)| rate / read),
            experts_per_step,
            experts_per_run: cell.routing.map(|routing| routing.experts_per_run),
            device: self.device,
            gpu: self.gpu.as_ref(),
        }
    }
}

impl GpuFigures {
    fn print(&self) -> Result<()> {
        let [weights, kv, pool, driver] = [
            self.weight_bytes,
            self.kv_bytes,
            self.pool_overhead_bytes,
            self.driver_overhead_bytes,
        ]
        .map(|bytes| DecimalBytes(bytes as u64));
        print_field("kernels", self.kernels)?;
        print_field("plain read", format_args!("{:.0} GB/s", self.read_bytes_per_second / 1e9))?;
        print_field("weights", weights)?;
        print_field("KV pages", kv)?;
        print_field(
            "other memory",
            format_args!("{pool} at the pool's peak, {driver} by the driver"),
        )
    }
}

fn print_cells([phase, figures @ ..]: [&str; 7]) -> Result<()> {
    print(format_args!("{phase:<8}{}", figures.map(|figure| format!("{figure:>12}")).concat()))
}

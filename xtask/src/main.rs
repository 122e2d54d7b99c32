//! Development tasks, run as `cargo xtask <task>`.

mod archive;
mod bench;
mod dist;
mod gpu;
mod process;
mod ptx;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use cargo_metadata::MetadataCommand;
use clap::Parser;

/// Development tasks: compiles the kernels, runs or packs the GPU tests, measures speed and packs a release.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the kernels that changed, and generate the Rust side of their parameter structs.
    Ptx {
        /// Change nothing, and fail if anything is out of date. Needs neither nvcc nor libclang.
        #[arg(long, conflicts_with = "only")]
        check: bool,
        /// Compile only these sources, each named without its folder and extension.
        #[arg(value_name = "NAME")]
        only: Vec<String>,
    },
    /// Assemble the portable images that changed for other GPUs than Hopper, and record that they pass.
    Assemble {
        /// Assemble only these sources' images, each named without its folder and extension.
        #[arg(value_name = "NAME")]
        only: Vec<String>,
    },
    /// Run the tests that need a GPU.
    GpuTest {
        /// Test only this crate. May be repeated.
        #[arg(short, long = "package", value_name = "CRATE")]
        packages: Vec<String>,
        /// Arguments for each test binary, after `--`.
        #[arg(last = true)]
        test_args: Vec<String>,
    },
    /// Pack the GPU tests and `mir` for a machine that has no Rust.
    GpuBundle {
        /// Pack only this crate's tests, and add its benchmarks. May be repeated.
        #[arg(short, long = "package", value_name = "CRATE")]
        packages: Vec<String>,
        /// The archive to write [default: gpu-bundle.tar.gz in cargo's target folder].
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Pack a release archive of `mir` and its manual.
    Dist {
        /// Pack this build of `mir`, and build none.
        #[arg(long, value_name = "FILE")]
        mir: Option<PathBuf>,
        /// The archive to write [default: mir-VERSION-ARCH-linux.tar.gz in cargo's target folder].
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Measure the speed table on this machine's GPU, and rewrite its documentation and chart.
    Bench {
        /// Measure nothing, and take the lines that `bench/run` wrote on another machine.
        #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "rows")]
        from: Vec<PathBuf>,
        /// Measure only these rows of bench/table.toml. The others keep their figures.
        #[arg(value_name = "ROW")]
        rows: Vec<String>,
    },
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    let workspace = MetadataCommand::new().no_deps().exec().context("cannot read the workspace")?;
    let root = workspace.workspace_root.as_std_path();
    match task {
        Task::Ptx { check: true, .. } => ptx::check(root),
        Task::Ptx { check: false, only } => ptx::update(root, &only),
        Task::Assemble { only } => ptx::assemble(root, &only),
        Task::GpuTest { packages, test_args } => gpu::test(&workspace, &packages, &test_args),
        Task::GpuBundle { packages, out } => gpu::bundle(&workspace, &packages, out),
        Task::Dist { mir, out } => dist::pack(&workspace, mir, out),
        Task::Bench { from, rows } if from.is_empty() => bench::measure(&workspace, &rows),
        Task::Bench { from, .. } => bench::import(root, &from),
    }
}

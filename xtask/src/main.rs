//! Development tasks, run as `cargo xtask <task>`.

mod gpu;
mod process;
mod ptx;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use cargo_metadata::MetadataCommand;
use clap::Parser;

/// Development tasks: compiles the kernels, and runs or packs the GPU tests.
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
    /// Run the tests that need a GPU.
    GpuTest {
        /// Test only this crate. May be repeated.
        #[arg(short, long = "package", value_name = "CRATE")]
        packages: Vec<String>,
        /// Arguments for each test binary, after `--`.
        #[arg(last = true)]
        test_args: Vec<String>,
    },
    /// Pack the GPU tests, the benchmarks and `mir` for a machine that has no Rust.
    GpuBundle {
        /// Pack only this crate's tests and benchmarks. May be repeated.
        #[arg(short, long = "package", value_name = "CRATE")]
        packages: Vec<String>,
        /// The archive to write [default: gpu-bundle.tar.gz in cargo's target folder].
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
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
        Task::GpuTest { packages, test_args } => gpu::test(&workspace, &packages, &test_args),
        Task::GpuBundle { packages, out } => gpu::bundle(&workspace, &packages, out),
    }
}

//! `mir doctor`

use anyhow::Result;

use crate::backend::{DeviceArgs, DeviceChoice};
use crate::cuda::{self, Gpu};
use crate::terminal::print_field;

/// Several times the largest L2 cache, so that the rate is that of device memory.
const READ_BYTES: usize = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
}

/// Fails if the GPU cannot run a kernel, unless the CPU was asked for.
pub fn run(args: &Args) -> Result<()> {
    print_field("mir", env!("CARGO_PKG_VERSION"))?;
    print_field("CPU", format_args!("{} threads", std::thread::available_parallelism()?))?;
    let ordinal = match args.device.device {
        DeviceChoice::Cpu => return Ok(()),
        DeviceChoice::Auto => 0,
        DeviceChoice::Cuda(ordinal) => ordinal,
    };

    for (library, version) in cuda::optional_libraries() {
        match version {
            Some(version) => print_field(library, version)?,
            None => print_field(library, "not found (optional)")?,
        }
    }
    print_field("driver", format_args!("CUDA {}", cuda::driver()?))?;
    for (ordinal, description) in cuda::describe_gpus()?.iter().enumerate() {
        print_field(&format!("GPU {ordinal}"), description)?;
    }

    let gpu = Gpu::open(ordinal, args.device.portable_kernels)?;
    print_field("kernels", gpu.kernels())?;
    let rate = gpu.read_bandwidth(READ_BYTES)? / 1e9;
    print_field("test kernel", format_args!("passed on GPU {ordinal}, reading {rate:.0} GB/s"))
}

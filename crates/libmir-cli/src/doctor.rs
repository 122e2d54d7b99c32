//! `mir doctor`

use anyhow::Result;
use indicatif::DecimalBytes;
use libmir::DeviceChoice;
use libmir_cuda::{CudaBackend, mircuda};

use crate::flags::DeviceArgs;
use crate::gpu::read_bandwidth;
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

    for (library, version) in [
        ("cuBLASLt", mircuda::cublaslt_version()),
        ("NVRTC", mircuda::nvrtc_version()),
        ("CUPTI", mircuda::cupti_version()),
    ] {
        match version {
            Ok(version) => print_field(library, version)?,
            Err(_) => print_field(library, "not found (optional)")?,
        }
    }
    print_field("driver", format_args!("CUDA {}", mircuda::driver_version()?))?;
    for (ordinal, gpu) in mircuda::devices()?.into_iter().enumerate() {
        print_field(&format!("GPU {ordinal}"), describe(gpu))?;
    }

    let gpu = CudaBackend::with_kernels(ordinal, args.device.kernels())?;
    print_field("kernels", gpu.context().kernel_path().name())?;
    let rate = read_bandwidth(&gpu, READ_BYTES)? / 1e9;
    print_field("test kernel", format_args!("passed on GPU {ordinal}, reading {rate:.0} GB/s"))
}

fn describe(gpu: mircuda::DeviceInfo) -> String {
    let (major, minor) = gpu.compute_capability;
    let (name, memory) = (gpu.name, DecimalBytes(gpu.total_memory as u64));
    format!("{name}, compute capability {major}.{minor}, {} SMs, {memory}", gpu.multiprocessors)
}

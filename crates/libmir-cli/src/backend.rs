//! Chooses between the GPU and the CPU, and hides the choice from the commands.

use std::fmt;
use std::str::FromStr;
use std::time::Instant;

use anyhow::Result;
use indicatif::DecimalBytes;
use libmir_models::Checkpoint;
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::SessionOptions;

use crate::cuda::{self, Gpu};
use crate::footprint::Footprint;
use crate::session::Session;
use crate::terminal::{note, progress_bar};

#[derive(clap::Args)]
pub struct DeviceArgs {
    /// Where to run: auto, cuda, cuda:N or cpu
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// Use the kernels that run on every GPU, and no cuBLASLt
    #[arg(long)]
    pub portable_kernels: bool,
}

#[derive(Clone, Copy)]
pub enum DeviceChoice {
    Auto,
    Cuda(usize),
    Cpu,
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok())
                .map(Self::Cuda)
                .ok_or("expected auto, cuda, cuda:N or cpu"),
        }
    }
}

impl DeviceArgs {
    pub fn start(&self) -> Result<Device> {
        Ok(match self.device {
            DeviceChoice::Cpu => Device::Cpu { gpu_error: None },
            DeviceChoice::Cuda(ordinal) => Device::Gpu(Gpu::open(ordinal, self.portable_kernels)?),
            DeviceChoice::Auto => Gpu::open(0, self.portable_kernels)
                .map_or_else(|error| Device::Cpu { gpu_error: Some(error) }, Device::Gpu),
        })
    }
}

pub enum Device {
    Gpu(Gpu),
    /// `gpu_error` is why the CPU was taken, unless it was asked for.
    Cpu {
        gpu_error: Option<anyhow::Error>,
    },
}

impl Device {
    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            Self::Cpu { .. } => None,
        }
    }

    pub fn name(&self) -> &str {
        self.gpu().map_or("CPU", Gpu::name)
    }

    pub fn load(&self, checkpoint: &Checkpoint) -> Result<(Model, Load)> {
        if let Self::Cpu { gpu_error: Some(error) } = self {
            note(format_args!("using the CPU: {error:#}"));
        }
        let bar = progress_bar("loading weights".into(), "{percent}%")?;
        let progress = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        let started = Instant::now();
        let model = match self {
            Self::Gpu(gpu) => Model::Gpu(gpu.load(checkpoint, progress)?),
            Self::Cpu { .. } => Model::Cpu(ReferenceModel::load(checkpoint, progress)?.into()),
        };
        let seconds = started.elapsed().as_secs_f64();
        Ok((model, Load { bytes: Footprint::new(checkpoint)?.weight_bytes, seconds }))
    }
}

/// How long the weights took to load.
#[derive(Clone, Copy)]
pub struct Load {
    bytes: u64,
    pub seconds: f64,
}

impl Load {
    pub fn bytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.seconds
    }
}

impl fmt::Display for Load {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, rate) = (DecimalBytes(self.bytes), self.bytes_per_second() / 1e9);
        write!(formatter, "loaded {bytes} of weights in {:.2} s, at {rate:.2} GB/s", self.seconds)
    }
}

pub enum Model {
    Gpu(cuda::Model),
    Cpu(Box<ReferenceModel>),
}

impl Model {
    pub fn session(&self, options: SessionOptions) -> Result<Session> {
        Ok(match self {
            Self::Gpu(model) => Session::Gpu(cuda::Session::new(model, options)?.into()),
            Self::Cpu(model) => Session::Cpu(ReferenceSession::new(model, options)?.into()),
        })
    }

    /// The memory of one KV page, over all layers.
    pub fn page_bytes(&self, options: &SessionOptions) -> Result<usize> {
        Ok(match self {
            Self::Gpu(model) => model.page_bytes(options)?,
            Self::Cpu(model) => model.page_bytes(options)?,
        })
    }

    /// The pages that fit in a GPU's free memory.
    pub fn fitting_pages(&self, options: &SessionOptions) -> Result<Option<usize>> {
        match self {
            Self::Gpu(model) => Ok(Some(model.fitting_pages(options)?)),
            Self::Cpu(_) => Ok(None),
        }
    }

    /// The device memory of the weights.
    pub fn device_bytes(&self) -> usize {
        match self {
            Self::Gpu(model) => model.device_bytes(),
            Self::Cpu(_) => 0,
        }
    }
}

//! Chooses between the GPU and the CPU, and hides the choice from the commands.

use std::str::FromStr;

use anyhow::Result;
use libmir_models::Checkpoint;
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::backend::{
    Executor, Input, Limits, Positions, Readback, SamplingLogits, SequenceStep, Step, StepOutput,
};
use libmir_runtime::kv::{BlockTable, PageAllocator};
use libmir_runtime::{SessionOptions, Uuid};

use crate::cuda::{self, Gpu};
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

    pub fn load(&self, checkpoint: &Checkpoint) -> Result<Model> {
        let bar = progress_bar("loading weights".into(), "{percent}%")?;
        let progress = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        match self {
            Self::Gpu(gpu) => Ok(Model::Gpu(gpu.load(checkpoint, progress)?)),
            Self::Cpu { gpu_error } => {
                if let Some(error) = gpu_error {
                    note(format_args!("using the CPU: {error:#}"));
                }
                Ok(Model::Cpu(ReferenceModel::load(checkpoint, progress)?.into()))
            }
        }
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

    /// The device memory of the weights.
    pub fn device_bytes(&self) -> usize {
        match self {
            Self::Gpu(model) => model.device_bytes(),
            Self::Cpu(_) => 0,
        }
    }
}

pub enum Session {
    Gpu(Box<cuda::Session>),
    Cpu(Box<ReferenceSession>),
}

impl Session {
    pub fn warm_up(&mut self) -> Result<()> {
        match self {
            Self::Gpu(session) => Ok(session.warm_up()?),
            Self::Cpu(_) => Ok(()),
        }
    }

    /// Runs a new sequence, a step for each slice, and gives each step's logits at every position.
    pub fn logits_by_step<'a>(
        &mut self,
        steps: impl Iterator<Item = &'a [u32]>,
    ) -> Result<impl Iterator<Item = Result<Vec<f32>>>> {
        let mut pages = PageAllocator::new(self.limits().page_size, self.limits().page_count)?;
        let (id, mut table) = (Uuid::new_v4(), BlockTable::new());
        Ok(steps.map(move |tokens| {
            pages.grow(&mut table, tokens.len())?;
            let sequence =
                [SequenceStep::new(id, Input::Tokens(tokens), &table, SamplingLogits::Full)];
            self.enqueue(&Step::new(&sequence).with_readback(Readback::Logits(Positions::All)))?;
            Ok(self.read()?.values)
        }))
    }

    /// The experts that the last step's rows chose in each routed layer. The CPU lists no layers.
    pub fn read_routing(&self) -> Result<Vec<Vec<u32>>> {
        match self {
            Self::Gpu(session) => Ok(session.read_routing()?),
            Self::Cpu(_) => Ok(Vec::new()),
        }
    }

    /// The device memory of the KV pages.
    pub fn device_kv_bytes(&self) -> usize {
        match self {
            Self::Gpu(session) => session.kv_bytes(),
            Self::Cpu(_) => 0,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Gpu(#[from] cuda::Error),
    #[error(transparent)]
    Cpu(#[from] libmir_reference::Error),
    #[error(transparent)]
    Runtime(#[from] libmir_runtime::Error),
}

impl Executor for Session {
    type Error = SessionError;

    fn limits(&self) -> &Limits {
        match self {
            Self::Gpu(session) => session.limits(),
            Self::Cpu(session) => session.limits(),
        }
    }

    fn enqueue(&mut self, step: &Step) -> Result<(), SessionError> {
        match self {
            Self::Gpu(session) => Ok(session.enqueue(step)?),
            Self::Cpu(session) => Ok(session.enqueue(step)?),
        }
    }

    fn read(&mut self) -> Result<StepOutput, SessionError> {
        match self {
            Self::Gpu(session) => Ok(session.read()?),
            Self::Cpu(session) => Ok(session.read()?),
        }
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), SessionError> {
        match self {
            Self::Gpu(session) => Ok(session.copy_page(from, to)?),
            Self::Cpu(session) => Ok(session.copy_page(from, to)?),
        }
    }
}

/// The limits that a session of `checkpoint` would have, to refuse input before weights are loaded.
pub fn limits(checkpoint: &Checkpoint, options: &SessionOptions) -> Result<Limits> {
    let spec = checkpoint.spec();
    Ok(Limits::new(options, spec.vocabulary, spec.hidden_size, spec.max_context)?)
}

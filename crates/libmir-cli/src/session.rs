//! A session on either device, and the flags that shape one.

use std::time::Duration;

use anyhow::{Result, bail};
use libmir_models::Checkpoint;
use libmir_reference::ReferenceSession;
use libmir_runtime::backend::{
    EmbeddingSpan, Executor, Input, Limits, Positions, Readback, SamplingLogits, SequenceStep,
    Step, StepOutput,
};
use libmir_runtime::kv::{BlockTable, KvElement, PageAllocator};
use libmir_runtime::{SessionOptions, Uuid};
use serde::Serialize;

use crate::cuda;

/// The most sequences that a command runs at once.
pub const MAX_BATCH: usize = 4096;

#[derive(clap::Args)]
pub struct SessionArgs {
    /// Give a request the same logits, bit for bit, however it is batched, chunked or cached
    #[arg(long)]
    pub deterministic: bool,
    /// The number type of stored keys and values
    #[arg(long, value_name = "TYPE", default_value = "bf16", ignore_case = true)]
    pub kv_dtype: KvType,
}

#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum KvType {
    Bf16,
    Fp8,
}

impl SessionArgs {
    /// The flags' settings, with the default sizes.
    pub fn options(&self) -> SessionOptions {
        let element = match self.kv_dtype {
            KvType::Bf16 => KvElement::Bf16,
            KvType::Fp8 => KvElement::Fp8,
        };
        SessionOptions::new().with_kv_element(element).with_deterministic(self.deterministic)
    }
}

/// One launch in a step.
pub struct KernelRun {
    pub operation: &'static str,
    pub kernel: String,
    pub start: Duration,
    pub end: Duration,
    pub bytes: usize,
}

pub enum Session {
    Gpu(Box<cuda::Session>),
    Cpu(Box<ReferenceSession>),
}

impl Session {
    /// Does now what would otherwise pause the first step of each batch size.
    pub fn warm_up(&mut self) -> Result<()> {
        match self {
            Self::Gpu(session) => Ok(session.warm_up()?),
            Self::Cpu(_) => Ok(()),
        }
    }

    /// The kernels of a step, in launch order.
    pub fn profile(&mut self, step: &Step) -> Result<Vec<KernelRun>> {
        match self {
            Self::Gpu(session) => cuda::profile(session, step),
            Self::Cpu(_) => bail!("the CPU runs no kernels"),
        }
    }

    /// Runs a new sequence, a step for each slice, and gives each step's logits at every position.
    pub fn logits_by_step<'a>(
        &mut self,
        steps: impl Iterator<Item = &'a [u32]>,
        mut spans: &'a [EmbeddingSpan],
    ) -> Result<impl Iterator<Item = Result<Vec<f32>>>> {
        let mut pages = PageAllocator::new(self.limits().page_size, self.limits().page_count)?;
        let (id, mut table) = (Uuid::new_v4(), BlockTable::new());
        Ok(steps.map(move |tokens| {
            pages.grow(&mut table, tokens.len())?;
            let own;
            (own, spans) = spans.split_at(
                spans.partition_point(|span| span.positions().start < table.token_count()),
            );
            let sequence =
                [SequenceStep::new(id, Input::Tokens(tokens), &table, SamplingLogits::Full)
                    .with_spans(own)];
            self.enqueue(&Step::new(&sequence).with_readback(Readback::Logits(Positions::All)))?;
            Ok(self.read()?.values)
        }))
    }

    /// The experts that the last step's rows chose in each routed layer. The CPU lists no layers.
    pub fn read_routing(&self) -> Result<Vec<Vec<u32>>, SessionError> {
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

    fn check_span(&self, span: &EmbeddingSpan) -> libmir_runtime::Result<()> {
        match self {
            Self::Gpu(session) => session.check_span(span),
            Self::Cpu(session) => session.check_span(span),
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

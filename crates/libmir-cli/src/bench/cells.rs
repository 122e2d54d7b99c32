//! The flags that choose the cells.

use std::num::{NonZeroUsize, ParseIntError};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use libmir::Capacity;

use super::workload::{Phase, SUFFIX_TOKENS, Workload};

const MAX_BATCH: usize = Capacity::MAX_BATCH;

const DEFAULT_PREFILL: [usize; 2] = [2048, 8192];

#[derive(clap::Args)]
pub struct CellArgs {
    /// Batch sizes to decode, or 0 for none. N@P gives a cell its own prompt length, as in 1@8192
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,8")]
    batch: Vec<Batch>,
    /// Tokens in each sequence before decoding starts
    #[arg(long, value_name = "N", default_value = "128")]
    prompt: NonZeroUsize,
    /// Tokens to decode for each sequence
    #[arg(long, value_name = "N", default_value = "256")]
    generate: NonZeroUsize,
    /// Prompt lengths to prefill, or 0 for none [default: 2048,8192, where the context allows]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    prefill: Option<Vec<usize>>,
    /// Prefix lengths, each timed to the first token without the prefix cache and from it
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    prefix: Vec<NonZeroUsize>,
    /// The most new tokens in a step, as in `mir serve`
    #[arg(long, value_name = "N", default_value_t = Capacity::STEP_TOKENS)]
    pub max_step_tokens: usize,
}

#[derive(Clone, Copy)]
struct Batch {
    size: usize,
    prompt: Option<NonZeroUsize>,
}

impl FromStr for Batch {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.split_once('@') {
            Some((size, prompt)) => Self { size: size.parse()?, prompt: Some(prompt.parse()?) },
            None => Self { size: text.parse()?, prompt: None },
        })
    }
}

impl CellArgs {
    pub fn workloads(&self, max_context: usize, drafts: usize) -> Result<Vec<Workload>> {
        let chunk = self.max_step_tokens;
        ensure!(chunk > 0, "--max-step-tokens must be at least 1");
        let decode = self.batch.iter().map(|&Batch { size, prompt }| Workload {
            phase: Phase::Decode(self.generate.get()),
            batch: size,
            prompt: prompt.unwrap_or(self.prompt).get(),
            drafts,
            chunk: chunk.max(size),
        });
        let alone = |phase, prompt| Workload { phase, batch: 1, prompt, drafts: 0, chunk };
        let fitting = DEFAULT_PREFILL.into_iter().filter(|&length| length <= max_context);
        let lengths = self.prefill.clone().unwrap_or_else(|| fitting.collect());
        let prefill = lengths.into_iter().map(|prompt| alone(Phase::Prefill, prompt));
        let prefixed = self.prefix.iter().flat_map(|prefix| {
            let prompt = prefix.get().saturating_add(SUFFIX_TOKENS);
            [Phase::Prefill, Phase::Cached].map(|phase| alone(phase, prompt))
        });
        let all = decode.chain(prefill).chain(prefixed);
        let workloads = Vec::from_iter(all.filter(|it| it.batch > 0 && it.prompt > 0));

        let batch = workloads.iter().map(|workload| workload.batch).max();
        let batch = batch.context("there is nothing to time: give --batch or --prefill a size")?;
        ensure!(batch <= MAX_BATCH, "--batch is {batch}, but must be at most {MAX_BATCH}");
        Ok(workloads)
    }
}

//! How timed requests draft.

use anyhow::{Result, ensure};
use libmir::Speculation;
use libmir_runtime::backend::{Limits, MAX_DRAFTS};
use libmir_runtime::{EngineOptions, RequestOptions};

use super::workload::random_tokens;

#[derive(clap::Args)]
pub struct DraftArgs {
    /// Verify guessed tokens: off, auto, lookup, mtp, or a drafter's folder or Hugging Face id
    #[arg(long, value_name = "DRAFTER", default_value = "off")]
    pub speculate: Speculation,
    /// Drafts of a sequence in each step [default: --accept rounded up, or else as many as pay]
    #[arg(long, value_name = "N")]
    drafts: Option<usize>,
    /// Simulate this mean number of tokens a step, whatever the drafts are. All work is still done
    #[arg(long, value_name = "N")]
    accept: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Drafting {
    pub is_on: bool,
    pub length: Option<usize>,
    /// The mean number of drafts that count as right, if that is simulated.
    pub assumed: Option<f64>,
}

impl DraftArgs {
    pub fn drafting(&self) -> Result<Drafting> {
        let is_on = self.speculate != Speculation::Off;
        ensure!(
            is_on || self.drafts.is_none() && self.accept.is_none(),
            "--drafts and --accept need --speculate"
        );
        let length =
            self.drafts.or(self.accept.map(|tokens| (tokens.ceil() as usize).min(MAX_DRAFTS)));
        let most = length.unwrap_or(MAX_DRAFTS);
        ensure!(most <= MAX_DRAFTS, "--drafts is {most}, but must be at most {MAX_DRAFTS}");
        if let Some(tokens) = self.accept {
            let is_possible = (1.0..=(most + 1) as f64).contains(&tokens);
            ensure!(is_possible, "--accept is {tokens}, but must be from 1 to {}", most + 1);
        }
        Ok(Drafting { is_on, length, assumed: self.accept.map(|tokens| tokens - 1.0) })
    }
}

impl Drafting {
    /// The most drafts of a sequence in a step.
    pub fn most(&self) -> usize {
        if self.is_on { self.length.unwrap_or(MAX_DRAFTS) } else { 0 }
    }

    pub fn engine(&self, mut options: EngineOptions) -> EngineOptions {
        options.draft_length = self.length;
        options.with_lookup(self.is_on)
    }

    /// A random text has nothing to look up, so a simulation gets random drafts.
    pub fn request(&self, options: RequestOptions, limits: &Limits) -> RequestOptions {
        if self.assumed.is_none() || !limits.looks_up {
            return options;
        }
        let vocabulary = limits.vocabulary;
        options.with_drafter(move |tokens: &[u32], most| {
            random_tokens(tokens.len() ^ tokens[0] as usize, most, vocabulary)
        })
    }
}

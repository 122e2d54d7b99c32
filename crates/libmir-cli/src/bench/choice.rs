//! How a timed request's tokens are chosen.

use anyhow::Result;
use libmir_models::text::SamplingDefaults;
use libmir_runtime::RequestOptions;
use libmir_runtime::backend::{Limits, Penalties, Sampling};

use super::drafts::Drafting;
use crate::flags::SamplingArgs;

#[derive(Clone, Copy)]
pub struct Choice {
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub drafting: Drafting,
}

impl Choice {
    /// The flags alone: greedy unless one asks for sampling, and with no limit that none sets.
    pub fn new(flags: &SamplingArgs, drafting: Drafting) -> Result<Self> {
        let (flags, none) = (flags.overrides(), SamplingDefaults::default());
        Ok(Self { sampling: flags.sampling(&none)?, penalties: flags.penalties(&none)?, drafting })
    }

    /// Whether each token is the model's own best.
    pub fn is_greedy(&self) -> bool {
        self.sampling.is_greedy() && self.penalties.is_neutral()
    }

    pub fn request(&self, max_tokens: usize, limits: &Limits) -> RequestOptions {
        let options = RequestOptions::new().with_max_tokens(max_tokens);
        self.drafting
            .request(options.with_sampling(self.sampling).with_penalties(self.penalties), limits)
    }
}

//! Who guesses the next tokens.

use libmir::{LoadOptions, Speculation};

#[derive(clap::Args)]
pub struct SpeculationArgs {
    /// On the CPU, verify several guessed tokens in a step: off, auto, lookup, mtp, or a drafter's
    /// folder or Hugging Face id. The answer stays the same
    #[arg(long, value_name = "DRAFTER", default_value = "off")]
    speculate: Speculation,
}

impl SpeculationArgs {
    pub fn apply(&self, options: LoadOptions) -> LoadOptions {
        options.with_speculation(self.speculate.clone())
    }
}

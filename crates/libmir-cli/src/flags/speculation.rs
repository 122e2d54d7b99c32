//! Who guesses the next tokens.

use libmir::{LoadOptions, Speculation};

#[derive(clap::Args)]
pub struct SpeculationArgs {
    /// Verify several guessed tokens in a step: off, auto, lookup, mtp, or a drafter's folder or
    /// Hugging Face id [default: auto on a GPU, off on the CPU]
    #[arg(long, value_name = "DRAFTER")]
    speculate: Option<Speculation>,
}

impl SpeculationArgs {
    pub fn apply(&self, mut options: LoadOptions) -> LoadOptions {
        options.speculation.clone_from(&self.speculate);
        options
    }
}

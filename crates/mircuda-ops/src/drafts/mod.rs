//! Operations of steps that verify drafts, and of the drafters that make them.

mod features;
mod guesses;
mod lookup;
mod verdict;

pub use features::{Carried, Convolution, Features};
pub use guesses::{Clusters, Codebooks, Guesses, HeadTokens, Placement};
pub use lookup::{DraftLookup, DraftLookupOperands};
use mircuda::LaunchConfig;
pub use verdict::{AcceptOperands, Correction, Verdict};

use crate::embedded;

/// A launch with at least `count` threads.
fn threads(count: u32) -> LaunchConfig {
    embedded::blocks(count.div_ceil(128), 128, 0)
}

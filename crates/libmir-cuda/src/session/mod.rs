//! Runs a model's steps.
//!
//! A step goes one way. `state` checks it, `inputs` uploads it, `runner` takes it through the
//! `drafter` and the `decoder`, `choice` samples, and `mailbox` and `reports` bring the results back. `lane` keeps
//! the copies of one step beside the kernels of another. A rank meets the others through `peers`.

mod activations;
mod adapters;
mod adjustments;
mod ahead;
mod branches;
mod choice;
mod coding;
mod decoder;
mod drafter;
mod encoder;
mod entry;
mod executor;
mod graphs;
mod inputs;
mod lane;
mod launches;
mod layer_inputs;
mod lists;
mod mailbox;
mod mixers;
mod pages;
mod parcels;
mod peers;
mod pool;
mod profile;
mod reports;
mod rewind;
mod routing;
mod runner;
mod sequence;
mod shape;
mod spans;
mod state;

pub use decoder::Tokens;
pub use drafter::{DeviceDrafter, DraftSlots, StepRows};
pub use encoder::CudaImageEncoder;
pub use profile::KernelProfile;
pub use state::{CudaModelSession, CudaMoeModelSession};

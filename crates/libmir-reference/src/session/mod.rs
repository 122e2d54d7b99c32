//! A model with a KV pool.

mod executor;
mod output;
mod ranks;
mod state;
mod step;

pub use ranks::ReferenceRanks;
pub use state::ReferenceSession;

//! A model with a KV pool.

mod executor;
mod output;
mod state;
mod step;

pub use state::ReferenceSession;

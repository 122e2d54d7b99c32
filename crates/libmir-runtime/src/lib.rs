//! What an engine and a back end agree on, with no CUDA.
//!
//! - [`kv`] keeps the books of a paged KV cache on the host.
//! - [`backend`] describes one step of a model, and the [`Executor`](backend::Executor) that runs it.
//! - [`Generation`] drives any executor from a prompt to the end of its answer.

pub mod backend;
mod error;
mod generation;
pub mod kv;

pub use backend::SessionOptions;
pub use error::{Error, Result};
pub use generation::{FinishReason, Generation, GenerationOptions};
pub use uuid::Uuid;

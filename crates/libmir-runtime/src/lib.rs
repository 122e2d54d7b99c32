//! A serving core, and what it and a back end agree on, with no CUDA.
//!
//! - [`Engine`] answers many requests at once on any executor: [`submit`](Engine::submit) them,
//!   and then [`step`](Engine::step) for a stream of events, or [`run`](Engine::run) for whole
//!   answers.
//! - [`EngineHandle`] gives an engine a thread, and any thread or task a stream of its answers.
//! - [`backend`] describes one step of a model, and the [`Executor`](backend::Executor) that runs it.
//! - [`kv`] keeps the books of a paged KV cache, for the engine or for a scheduler of your own.

pub mod backend;
mod engine;
mod error;
mod handle;
pub mod kv;
mod request_id;

pub use backend::SessionOptions;
pub use engine::*;
pub use error::*;
pub use handle::*;
pub use request_id::RequestId;
pub use uuid::Uuid;

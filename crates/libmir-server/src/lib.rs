//! OpenAI's and Anthropic's HTTP APIs for an [`Engine`](libmir_runtime::Engine), on any executor.
//!
//! A [`Server`] answers chat completions, responses, messages, completions and embeddings, and has
//! `/health` and Prometheus `/metrics`. The engine runs on a thread of its own. Each request is logged
//! through `tracing`.
//!
//! ```
//! use std::error::Error;
//!
//! use libmir_models::text::TextModel;
//! use libmir_runtime::{Engine, EngineOptions, backend::Executor};
//! use libmir_server::{Server, ServerOptions};
//! use tokio::net::TcpListener;
//!
//! async fn serve(
//!     session: impl Executor + Send + 'static,
//!     text: TextModel,
//!     shutdown: impl Future<Output = ()>,
//! ) -> Result<(), Box<dyn Error>> {
//!     let engine = Engine::new(session, EngineOptions::new())?;
//!     let server = Server::new("my-model", text, engine, ServerOptions::new());
//!     Ok(server.serve(TcpListener::bind("127.0.0.1:8000").await?, shutdown).await?)
//! }
//! ```

mod admission;
mod budget;
mod credential;
mod error;
mod http;
mod log;
mod metrics;
mod model;
mod options;
mod request;
mod response;
mod server;
mod workers;

pub use axum;
pub use options::{CacheSharing, ServerOptions};
pub use server::Server;

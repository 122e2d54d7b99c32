//! The way from a body to the engine. Each stage takes its places and its memory before it works.

mod answers;
mod body;
mod embeddings;
mod intake;
mod prompts;

pub use answers::{Answers, Sent};
pub use body::discard;
pub use intake::Intake;

//! Reads a model's reply as its tokens arrive.

mod calls;
mod decoder;
mod parser;
mod splitter;

pub(super) use calls::Calls;
pub use decoder::{Reasoning, ReplyDecoder};
pub use splitter::{Part, Piece, Splitter};

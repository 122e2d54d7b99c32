//! Reads a model's reply as its tokens arrive.

mod decoder;
mod parser;
mod splitter;

pub use decoder::{Reasoning, ReplyDecoder};
pub use splitter::{Part, Piece, Splitter};

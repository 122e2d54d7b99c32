//! Reads a body's fields, and refuses what can be refused without tokenizing or decoding.

mod chat;
mod conversation;
mod embeddings;
mod format;
mod images;
mod json;
mod messages;
mod parse;
mod responses;
mod scope;
mod settings;
mod source;
mod text;
mod tokens;

pub use embeddings::Inputs;
pub use format::{Endpoint, Format};
pub use images::{ImageFile, ImageUrl};
pub use json::parse as parse_json;
pub use parse::Request;
pub use scope::Caller;
pub use settings::Settings;
pub use source::Source;
pub use tokens::{read_counted, read_tokenized};

//! Reads a body's fields, and refuses what can be refused without tokenizing or decoding.

mod chat;
mod fields;
mod format;
mod images;
mod json;
mod parse;
mod scope;
mod settings;
mod source;
mod text;

pub use format::{Endpoint, Format};
pub use images::{ImageFile, ImageUrl};
pub use json::parse as parse_json;
pub use parse::Request;
pub use settings::Settings;
pub use source::Source;

//! Fetches a model from the Hugging Face Hub, into the cache that Python's tools share.
//!
//! `fetch` picks a commit, and `files` says which of its files are needed. `download` brings one
//! through `client` into the `cache`, which holds nothing that has not matched its `checksum`.

mod cache;
mod checksum;
mod client;
mod download;
mod error;
mod fetch;
mod files;
mod names;
mod retry;
mod settings;

pub use error::HubError;
pub(crate) use fetch::fetch;
pub(crate) use names::{MAIN, ModelId};
pub use settings::Hub;

//! Fetches a model from the Hugging Face Hub, into the cache that Python's tools share.
//!
//! `fetch` picks a commit, and `files` asks a `supply` for those of its files that are needed.
//! `download` brings one through `client` into the `cache`, once it has matched its `checksum`.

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
mod shards;
mod supply;
mod variant;

pub use error::HubError;
pub(crate) use fetch::fetch;
pub(crate) use files::Order;
pub(crate) use names::{MAIN, ModelId};
pub use settings::Hub;

//! Fetching models, from a stand-in for the Hub on the loopback interface.

mod cache;
mod conventions;
mod files;
mod gguf;
mod mock;
mod support;
mod transfers;

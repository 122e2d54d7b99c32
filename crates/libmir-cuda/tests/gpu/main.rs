//! Runs the public API on a GPU, on both kernel paths.

mod batches;
mod fixtures;
mod loading;
mod paged;
mod prepared;
mod quantized;
mod refusals;
mod selected;
mod sequences;
mod support;

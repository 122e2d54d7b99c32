//! Runs the public API on a GPU, on both kernel paths.

mod adapters;
mod batches;
mod capacity;
mod contract;
mod deterministic;
#[path = "../../../libmir-reference/tests/reference/drafting/mod.rs"]
mod drafting;
mod drafts;
mod engine;
mod family;
mod faults;
mod fixtures;
mod fp8;
mod grids;
mod hybrids;
mod latents;
mod loading;
mod own_drafter;
mod paged;
mod pair;
mod plans;
mod prepared;
mod quantized;
mod ranks;
mod refusals;
mod selected;
mod sequences;
mod settings;
mod support;
mod updates;
mod vision;

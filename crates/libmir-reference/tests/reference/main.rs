//! The reference against transformers, and its sessions and sampler against their contracts.

mod engine;
mod fixtures;
mod knock_outs;
mod logits;
mod mutations;
mod quantized;
mod random_routing;
mod sampler;
mod session;
mod support;
mod vision;

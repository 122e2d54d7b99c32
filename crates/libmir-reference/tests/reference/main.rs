//! The reference against transformers, and its sessions and sampler against their contracts.

mod fixtures;
mod knock_outs;
mod quantized;
mod random_routing;
mod sampler;
mod session;
mod support;

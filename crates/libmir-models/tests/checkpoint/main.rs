//! Checkpoints as users have them, and as they get damaged.

mod experts;
mod files;
mod hybrids;
mod parts;
mod quantized;
mod random;
mod reading;
mod rope;
mod settings;
mod support;
mod tensors;

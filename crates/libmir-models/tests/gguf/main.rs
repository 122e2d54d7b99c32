//! GGUF files. The reference holds each architecture's logits to those of transformers.

mod damage;
mod finding;
mod refusals;
mod support;
mod text;
mod weights;

//! A complete CUDA back end for Rust LLM engines.

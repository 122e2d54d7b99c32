//! The runtime's books, checks and engine.

mod kv;
mod sampling;
mod steps;

//! The runtime's books, checks and engine.

mod engine;
mod kv;
mod prefix;
mod sampling;
mod steps;

//! The runtime's books, checks and generation driver.

mod generation;
mod kv;
mod sampling;
mod steps;

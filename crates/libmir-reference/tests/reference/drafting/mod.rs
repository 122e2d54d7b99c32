//! Checks of drafters on any back end. The GPU's tests include this folder too.

pub mod answers;
mod oracle;

pub use oracle::{CUTS, DRAFTERS, Oracle};

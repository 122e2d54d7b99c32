//! Checks the host-and-device headers of `kernels/include` against independent Rust, with no GPU.
//!
//! The headers are compiled as C into a small program, `call.c`, that calls their functions by
//! name. A new function needs a line there and a test here.

mod layout;
mod numbers;
mod program;

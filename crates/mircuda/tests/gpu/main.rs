//! Tests of the public API on a GPU. They need Hopper, cuBLASLt and NVRTC.

#![allow(unsafe_code)]

mod context;
mod graphs;
mod kernels;
mod matmul;
mod memory;
mod modules;
mod rig;
mod streams;

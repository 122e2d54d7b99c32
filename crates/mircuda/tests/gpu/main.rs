//! Tests of the public API on a GPU. They need Hopper, cuBLASLt, NVRTC and CUPTI.

#![allow(unsafe_code)]

mod context;
mod graphs;
mod kernels;
mod matmul;
mod memory;
mod modules;
mod rig;
mod streams;
mod trace;

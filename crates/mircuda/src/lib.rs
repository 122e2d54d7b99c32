//! Safe CUDA device primitives.

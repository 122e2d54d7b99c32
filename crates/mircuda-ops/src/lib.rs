//! CUDA kernels for language models, as checked operations.

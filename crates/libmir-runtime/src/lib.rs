//! Paged KV bookkeeping and the executor trait, with no CUDA.

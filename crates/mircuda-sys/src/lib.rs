//! Finds and calls the CUDA driver, cuBLASLt and NVRTC.

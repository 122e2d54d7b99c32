// Marks a function that compiles both for the device and as C11, so that host tests can check it.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define MIR_SHARED __host__ __device__ __forceinline__
#else
#define MIR_SHARED static inline
#endif

// The streaming product on row-major BF16 weights.
#include "streaming.cuh"

MIR_STREAMING_KERNEL(streaming_bf16, Bf16Slices)

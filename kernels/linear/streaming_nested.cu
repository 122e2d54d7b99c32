// The streaming product on the formats of nested.cuh.
#include "streaming.cuh"

MIR_FOR_NESTED_SLICES(MIR_STREAMING_KERNEL, streaming)

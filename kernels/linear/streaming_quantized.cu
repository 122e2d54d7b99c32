// The streaming product on quantized weights, which are unpacked in registers.
#include "streaming.cuh"

MIR_FOR_QUANTIZED_SLICES(MIR_STREAMING_KERNEL, streaming)
MIR_STREAMING_KERNEL(streaming_row_major_mxfp8, RowMajorMxFp8Slices)

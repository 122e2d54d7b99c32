// The streaming product on quantized weights, which are unpacked in registers.
#include "streaming.cuh"

MIR_QUANTIZED_STREAMING_KERNELS(streaming, streaming::PlainWork)
MIR_STREAMING_KERNEL(streaming_row_major_mxfp8, RowMajorMxFp8Slices, streaming::PlainWork)

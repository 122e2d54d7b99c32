// The streaming product on quantized weights, which are unpacked in registers.
#include "streaming.cuh"

MIR_STREAMING_KERNEL(streaming_quantized, QuantizedSlices, streaming::PlainWork, 4)
MIR_STREAMING_KERNEL(streaming_row_major_mxfp8, RowMajorMxFp8Slices, streaming::PlainWork, 2)

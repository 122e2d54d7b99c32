// Experts for a few tokens, on quantized weights.
#include "selected.cuh"

MIR_QUANTIZED_STREAMING_KERNELS(project, ProjectWork<>)
MIR_QUANTIZED_STREAMING_KERNELS(reduce, ReduceWork)
MIR_STREAMING_KERNEL(project_row_major_mxfp8_4, RowMajorMxFp8Slices, ProjectWork<4>)
MIR_STREAMING_KERNEL(project_row_major_mxfp8_8, RowMajorMxFp8Slices, ProjectWork<8>)

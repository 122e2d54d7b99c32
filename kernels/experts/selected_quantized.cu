// Experts for a few tokens, on quantized weights.
#include "selected.cuh"

MIR_FOR_QUANTIZED_SLICES(MIR_VECTOR_KERNEL, project, ProjectWork<>)
MIR_FOR_QUANTIZED_SLICES(MIR_VECTOR_KERNEL, reduce, ReduceWork)
MIR_VECTOR_KERNEL(project_row_major_mxfp8_4, RowMajorMxFp8Slices, ProjectWork<4>)
MIR_VECTOR_KERNEL(project_row_major_mxfp8_8, RowMajorMxFp8Slices, ProjectWork<8>)

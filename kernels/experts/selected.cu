// Experts for a few tokens, on BF16 weights.
#include "selected.cuh"

MIR_VECTOR_KERNEL(project_bf16, Bf16Slices, ProjectWork<>)
MIR_VECTOR_KERNEL(reduce_bf16, Bf16Slices, ReduceWork)

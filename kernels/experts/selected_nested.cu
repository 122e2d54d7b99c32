// Experts for a few tokens, on the formats of nested.cuh.
#include "selected.cuh"

MIR_FOR_NESTED_SLICES(MIR_VECTOR_KERNEL, project, ProjectWork<>)
MIR_FOR_NESTED_SLICES(MIR_VECTOR_KERNEL, reduce, ReduceWork)

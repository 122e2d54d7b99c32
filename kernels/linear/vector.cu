// The product of up to four rows on row-major BF16 weights.
#include "vector.cuh"

MIR_VECTOR_KERNEL(vector_bf16, Bf16Slices, vector::PlainWork<1>)
MIR_VECTOR_KERNEL(vectors_bf16, Bf16Slices, vector::PlainWork<VECTOR_ROWS>)

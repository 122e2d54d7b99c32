// The product of up to four rows on the formats of nested.cuh.
#include "vector.cuh"

MIR_FOR_NESTED_SLICES(MIR_VECTOR_KERNEL, vector, vector::PlainWork<1>)
MIR_FOR_NESTED_SLICES(MIR_VECTOR_KERNEL, vectors, vector::PlainWork<VECTOR_ROWS>)

// The product of up to four rows on quantized weights, which are unpacked in registers.
#include "vector.cuh"

MIR_FOR_QUANTIZED_SLICES(MIR_VECTOR_KERNEL, vector, vector::PlainWork<1>)
MIR_FOR_QUANTIZED_SLICES(MIR_VECTOR_KERNEL, vectors, vector::PlainWork<VECTOR_ROWS>)

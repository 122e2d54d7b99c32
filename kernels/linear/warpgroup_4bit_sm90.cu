// The warpgroup product on 4-bit weights with no zero points.
#include "warpgroup_quantized.cuh"

MIR_QUANTIZED_WARPGROUP_KERNELS(biased4, Biased4Formats)
MIR_QUANTIZED_WARPGROUP_KERNELS(fp4, Fp4Formats)

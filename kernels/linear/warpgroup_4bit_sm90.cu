// The warpgroup product on 4-bit weights with no zero points.
#include "warpgroup_quantized.cuh"

MIR_FOUR_BIT_WARPGROUP_KERNELS(biased4, Biased4Formats, 128, Biased4<128>, Biased4<32>)
MIR_FOUR_BIT_WARPGROUP_KERNELS(fp4, Fp4Formats, 16, NvFp4, MxFp4)

// The warpgroup product on quantized weights of every other format.
#include "warpgroup_quantized.cuh"

MIR_QUANTIZED_WARPGROUP_KERNELS(zero_point4, ZeroPoint4Formats)
MIR_QUANTIZED_WARPGROUP_KERNELS(8bit, EightBitFormats)
MIR_QUANTIZED_WARPGROUP_KERNELS(other, OtherFormats)

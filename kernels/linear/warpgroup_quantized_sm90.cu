// The warpgroup product on quantized weights of every other format.
#include "warpgroup_quantized.cuh"

MIR_FOUR_BIT_WARPGROUP_KERNELS(zero_point4, ZeroPoint4Formats, 128, ZeroPoint4<128>, ZeroPoint4<32>)
MIR_QUANTIZED_WARPGROUP_KERNELS(8bit, EightBitFormats)
MIR_QUANTIZED_WARPGROUP_KERNELS(other, OtherFormats)

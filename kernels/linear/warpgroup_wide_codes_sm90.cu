// The warpgroup product of BF16 inputs with compact BF16 weights, and with FP8 ones.
#include "warpgroup_quantized.cuh"

MIR_QUANTIZED_WARPGROUP_KERNELS(compact, CompactFormats)
MIR_QUANTIZED_WARPGROUP_KERNELS(fp8, Fp8Formats)

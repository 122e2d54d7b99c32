// The tiled product on compact BF16 weights, and on FP8 ones.
#include "tiled_quantized.cuh"

MIR_TILED_KERNELS(tiled_compact, QuantizedWeights<CompactFormats>)
MIR_TILED_KERNELS(tiled_fp8, QuantizedWeights<Fp8Formats>)

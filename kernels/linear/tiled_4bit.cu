// The tiled product on 4-bit weights with no zero points.
#include "tiled_quantized.cuh"

MIR_TILED_KERNELS(tiled_biased4, QuantizedWeights<Biased4Formats>)
MIR_TILED_KERNELS(tiled_fp4, QuantizedWeights<Fp4Formats>)

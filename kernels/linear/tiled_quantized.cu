// The tiled product on quantized weights of every other format.
#include "tiled_quantized.cuh"

MIR_TILED_KERNELS(tiled_zero_point4, QuantizedWeights<ZeroPoint4Formats>)
MIR_TILED_KERNELS(tiled_8bit, QuantizedWeights<EightBitFormats>)
MIR_TILED_KERNELS(tiled_other, QuantizedWeights<OtherFormats>)
MIR_TILED_KERNELS(tiled_row_major_mxfp8, RowMajorWeights)

// The linear layer for many rows on the portable path, and for unaligned operands on both.
#include "tiled_product.cuh"

MIR_TILED_KERNELS(tiled_bf16, tiled::Bf16Weights)

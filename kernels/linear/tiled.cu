// The linear layer for many rows on the portable path, and for unaligned operands on both.
#include "tiled_product.cuh"

extern "C" __global__ void __launch_bounds__(tiled::kThreads, 2) tiled_bf16(const __grid_constant__ Product product) {
  const Matrix& weight = product.weight;
  tiled::multiply(product, tiled::RowMajor{static_cast<const bf16*>(weight.values), weight.rows, weight.columns});
}

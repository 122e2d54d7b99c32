// The second launch of a split product. To norm its rows too, a block takes a whole one.
#include "../rows/rounding.cuh"
#include "finish.cuh"

extern "C" __global__ void __launch_bounds__(1024) finish_product(const __grid_constant__ FinishParams p) {
  release_next_kernel();
  finish_and_norm(p, [](float value) { return block_sum(value); });
}

// This one rounds the normed row, as the next product's input.
extern "C" __global__ void __launch_bounds__(1024)
    finish_and_round(const __grid_constant__ FinishParams p, const __grid_constant__ RoundParams next) {
  RowNorm norm(next.norm, next.features);
  release_next_kernel();
  const u32 column = threadIdx.x * 8;
  const Chunk values = column < next.features ? finish_outputs(p, blockIdx.y, column) : Chunk{};
  RoundedRow(next.rounding, norm, SpreadRow{values, next.features}).store(1, [](u32) { return blockIdx.y; });
}

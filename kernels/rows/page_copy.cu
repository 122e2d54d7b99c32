// Copies one page in each of many pools, with a block for each pool.
#include "block.cuh"
#include "params/rows.h"

extern "C" __global__ void __launch_bounds__(kThreads) copy_pages(const __grid_constant__ PageCopyParams p) {
  const PageMove& move = p.moves[blockIdx.x];
  const u32* __restrict__ source = move.source;
  u32* __restrict__ target = move.target;
#pragma unroll 8
  for (u64 word = threadIdx.x; word < move.words; word += kThreads) target[word] = source[word];
}

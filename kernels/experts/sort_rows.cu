// Sorts the rows of a decode step by expert. With so few, each block can count the rows ahead of its
// own, which is sooner than a launch could tell it. The first block only writes the groups.
#include "../rows/norm.cuh"
#include "groups.cuh"
#include "prefetch.cuh"

constexpr u32 kMaxRows = 1024;
static_assert(kMaxRows >= kMaxNormThreads, "the first block has a counter for each thread");

MIR_DEVICE void count_groups(const SortParams& p, u32* counters) {
  counters[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
#pragma unroll 1
  for (u32 a = threadIdx.x; a < p.count; a += blockDim.x) atomicAdd(counters + expert_of(p.assignments, a), 1);
  __syncthreads();
  write_groups(p, counters[threadIdx.x]);
}

MIR_DEVICE void place_row(const SortParams& sort, const MoveParams& move, u32 assignment, u32* experts) {
  if (assignment == 0) prefetch_vector(move.norm.weight, move.features);
  const u32 source = unsorted_row(sort.assignments, move.source_order, assignment);
  wait_for_previous_kernel();
  RowNorm norm(move.norm, move.features);
  const HeldRow row(move.source, source, move.features);
#pragma unroll 1
  for (u32 a = threadIdx.x; a < sort.count; a += blockDim.x) experts[a] = expert_of(sort.assignments, a);
  __syncthreads();
  const u32 own = experts[assignment];
  prefetch_expert(move, assignment, own);

  u32 ahead = 0;
  for (u32 a = lane_id(); a < sort.count; a += 32) ahead += experts[a] < own + (a < assignment);
  const u32 position = __reduce_add_sync(kAllLanes, ahead);
  if (threadIdx.x == 0) sort.positions[assignment] = position;
  const auto target = row_of(move.target, position, move.features);
  norm.normalize(row, [&](u32 first, const Chunk& chunk) { target.store(first, chunk); });
}

extern "C" __global__ void __launch_bounds__(kMaxNormThreads) sort_rows(const __grid_constant__ SortRowsParams p) {
  __shared__ u32 words[kMaxRows];
  release_next_kernel();
  blockIdx.x == 0 ? count_groups(p.sort, words) : place_row(p.sort, p.move, blockIdx.x - 1, words);
}

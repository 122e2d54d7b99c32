// Sorts the assignments by expert, and cuts each expert's rows into groups. It is one block, with
// a thread for each expert.
//
// The order within an expert depends on timing. No result does, since a row's sums are the same
// wherever it lies in a tile.
#include "groups.cuh"

constexpr u32 kThreads = kMaxExperts;

extern "C" __global__ void __launch_bounds__(kThreads) sort_assignments(const __grid_constant__ SortParams p) {
  __shared__ u32 counters[kMaxExperts];
  counters[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  const u32 first_expert = threadIdx.x < p.count ? expert_of(p.assignments, threadIdx.x) : 0;
  auto count = [&](u32 a) {
    return atomicAdd(counters + (a < kThreads ? first_expert : expert_of(p.assignments, a)), 1);
  };
#pragma unroll 4
  for (u32 a = threadIdx.x; a < p.count; a += kThreads) count(a);
  __syncthreads();

  counters[threadIdx.x] = write_groups(p, counters[threadIdx.x]);
  __syncthreads();
#pragma unroll 4
  for (u32 a = threadIdx.x; a < p.count; a += kThreads) p.positions[a] = count(a);
}
